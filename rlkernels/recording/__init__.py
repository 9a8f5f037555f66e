"""`RunRecorder` and the format that it writes, with the readers of that format.

Format, version 1
=================
Any program can write this folder. One without format.json is version 1, and a newer version is refused.

    format.json                 {"format_version": 1}
    events.jsonl                one line for each update
    call-u01.npz                the tensors of update 1
    rank_1/                     events.jsonl and call-uNN.npz of each rank after the first
    step_1/train/rank0_0.json   an episode; any name that ends in .json is read
    superseded_1/               records that a resumed run has replaced, which the reports ignore

An update's line has `"stage": "update"`, `update` and `epoch`. It may have `dppo` and `ppo`, with the fields of those
classes and `"inf"` for infinity. It may also have these counts, which the report compares with its own:
`n_loss_tokens`, `n_pos_adv`, `n_neg_adv`, `dppo_masked`, `ppo_clipped`, `removed_nonzero_grad_pos`,
`removed_nonzero_grad_neg`, `ratio_cap_hits` and `ratio_cap_hits_nonzero_adv`. A line with `"stage": "sentinel"` holds a
probe of your own, such as `after_update` and `mean_logprob`, and is copied to the analysis.

An update's .npz file has the arrays `current_lp`, `sampler_lp`, `adv` and `mask`, each of the shape `[B, T]`, which
takes 13 bytes a position. The reader also accepts `[N]`, and one advantage for each row. A packed micro-batch is stored
as one row, with each token's advantage. The optional array `dppo_divergence` holds the `divergence` of
`RunRecorder.add`, in 4 more bytes a position. A release that does not know this array ignores it, and lists the logged
counts that then disagree.

An episode has `raw_final_message`, `parsed_final_message` and `total_reward`. It may have `metrics_dict`, with `tokens`
and `steps`.

Imperfect files
===============
- These give the result of clean files: compact or indented JSON, a log that is a JSON array, a byte-order mark, UTF-16,
  CRLF, blank lines, numbers in quotes, zero-padded names, stray files, and masks of any numeric dtype.
- A null count is not compared, a null message is empty, and a null setting has its default. A null `ratio_cap` is the
  exception: it means no cap.
- There is a warning for live log-probs above 0, for epochs that count from 0, and for an unknown setting.
- A cut-off or unreadable line or episode, an unknown stage, and arrays without a line are named in a warning and left
  out of every denominator.
- A null or non-finite reward and a non-finite live token are named in a warning and left out of the means.
- An array that is missing, damaged, of the wrong shape or made of Python objects is an error that names the file.
  Nothing is ever unpickled.

Limits
======
These are checked on file sizes, listings and array headers, before the data is read. An episode that is too large is
named and left out, and anything else is an error.

    an array                                    2²⁸ values
    an epoch, over all ranks and with padding   2³¹ tokens
    events.jsonl                                64 MiB, and 1,000 unreadable lines
    an episode                                  64 MiB
    the number of episodes                      5,000,000
"""

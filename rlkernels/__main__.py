from rlkernels.cli import main

raise SystemExit(main())

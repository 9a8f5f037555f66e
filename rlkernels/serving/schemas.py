"""The fields of a request, of each task's inputs and of a canary. Every complaint names the field."""

import reprlib
from collections.abc import Collection
from itertools import islice
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    FiniteFloat,
    GetPydanticSchema,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from rlkernels.objectives import DPPO
from rlkernels.serving.request import BadRequest, parse_json

_LARGEST_NUMBER = 1e30  # well inside float32
_LARGEST_LOGPROB = 1e-3  # a sampler's rounding may pass 0; more means that probabilities or losses were sent
_ONE, _MANY = "<one>", "<many>"  # pydantic puts a union's tag into the path of an error
# Hugging Face's clients address these to the platform, and not to the model.
_PLATFORM_OPTIONS = ("wait_for_model", "use_cache", "use_gpu", "dont_load_model")
_MOST_KEYS = 16  # that are named in a reply or looked at in an object; no schema has so many
_KINDS = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}
_COMPLAINTS = {
    "missing": "is missing",
    "too_short": "is empty",
    "string_type": "must be a string; got {got}",
    "list_type": "must be a list; got {got}",
    "dict_type": "must be an object; got {got}",
    "model_type": "must be an object with the fields {fields}; got {got}",
    "extra_forbidden": "has the unknown field {key}; it takes {fields}",
    "string_unicode": "has an unknown field, whose name is not valid Unicode",
    "out_of_range": "must be {msg}; got {got}",
    "value_error": "{error}",
}

_Item = TypeVar("_Item")
_Schema = TypeVar("_Schema", bound=BaseModel)


def _described(schema: core_schema.CoreSchema, description: str) -> GetPydanticSchema:
    """One message for a wrong type and a wrong value alike."""
    described = core_schema.custom_error_schema(schema, "out_of_range", custom_error_message=description)
    return GetPydanticSchema(lambda _type, _handler: {**described})


def _between(least: float, most: float) -> GetPydanticSchema:
    schema = core_schema.float_schema(strict=True, allow_inf_nan=False, ge=least, le=most)
    return _described(schema, f"a number from {least:g} to {most:g}")


def _checked_text(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has half a surrogate pair at character {error.start}") from None
    return text


_Text = Annotated[str, Field(strict=True), AfterValidator(_checked_text)]
_Number = Annotated[float, _between(-_LARGEST_NUMBER, _LARGEST_NUMBER)]
_Logprob = Annotated[float, _between(-_LARGEST_NUMBER, _LARGEST_LOGPROB)]
# Without fail_fast, a list of a million bad items would make a million errors.
_List = Annotated[list[_Item], Field(strict=True, fail_fast=True)]
_Filled = Annotated[list[_Item], Field(strict=True, fail_fast=True, min_length=1)]
_Advantages = Annotated[
    Annotated[_Number, Tag(_ONE)] | Annotated[_List[_Number], Tag(_MANY)],
    Discriminator(lambda value: _MANY if isinstance(value, list) else _ONE),
]


class _Object(BaseModel):
    """A JSON object with no unknown field. A field that is null counts as absent, unless it is in `null_is_a_value`."""

    model_config = ConfigDict(extra="forbid")
    null_is_a_value: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        optional = cls.model_fields.keys() - cls.null_is_a_value
        present = ((key, value) for key, value in values.items() if value is not None or key not in optional)
        return dict(islice(present, _MOST_KEYS))  # or a million unknown fields would make a million errors


class _Envelope(_Object):
    null_is_a_value = ("inputs",)

    inputs: Any
    parameters: dict[Any, Any] = {}
    options: dict[Any, Any] = {}


class _CanaryCase(BaseModel):
    """Other fields, such as a user's notes, are not read."""

    request: Any
    logits: _Filled[FiniteFloat] | None = None
    logprobs: _Filled[FiniteFloat] | None = None


class Canary(_Object):
    version: int
    metric: Literal["tv", "kl"] = "tv"
    delta: Annotated[FiniteFloat, Field(gt=0)]
    cases: _Filled[_CanaryCase]


class VerifyInputs(_Object):
    policy: _Text
    evidence: _Text
    claim: _Text


class _DPPOSettings(_Object):
    null_is_a_value = ("ratio_cap",)

    metric: _Text | None = None
    delta: _Number | None = None
    delta_high: _Number | None = None
    ratio_cap: _Number | None = None

    @model_validator(mode="after")
    def _is_valid(self) -> "_DPPOSettings":
        try:
            self.objective()
        except ValueError as error:
            raise ValueError(f"is not valid: {error}") from None
        return self

    def objective(self) -> DPPO:
        return DPPO(**self.model_dump(exclude_unset=True))


class ScoreInputs(_Object, Generic[_Item]):
    """A validator sees the fields above its own, so their order matters."""

    prompt_ids: _Filled[_Item] | None = None
    prompt: _Text | None = Field(None, validate_default=True)
    completion_ids: _Filled[_Item] | None = None
    completion: _Text | None = Field(None, validate_default=True)
    temperature: Annotated[float, _between(1e-3, 1e3)] = 1.0
    sampler_logprobs: _List[_Logprob] | None = None
    advantages: _Advantages | None = None
    dppo: _DPPOSettings | None = None

    @field_validator("prompt", "completion", mode="before")
    @classmethod
    def _text_or_ids(cls, text: object, info: ValidationInfo) -> object:
        ids_name = f"{info.field_name}_ids"
        if (text is None) == (info.data.get(ids_name) is None):
            both = f"and {ids_name} are both given; send one"
            raise ValueError(f"is missing, and so is {ids_name}" if text is None else both)
        return text

    @field_validator("advantages", "dppo", mode="before")
    @classmethod
    def _needs_the_sampler(cls, value: object, info: ValidationInfo) -> object:
        if info.data.get("sampler_logprobs") is None:
            raise ValueError("needs sampler_logprobs, which is missing")
        return value


def score_schema(vocab_size: int) -> type[ScoreInputs[int]]:
    ids = _described(core_schema.int_schema(strict=True, ge=0, lt=vocab_size), f"a token id, 0 to {vocab_size - 1}")
    return ScoreInputs[Annotated[int, ids]]


def validate(schema: type[_Schema], inputs: object, prefix: str = "", whole: str = "inputs") -> _Schema:
    """Raises a `BadRequest` for the first fault. `prefix` goes before the name of a field, as in `inputs[3].`."""
    try:
        return schema.model_validate(inputs)
    except ValidationError as error:
        # A misspelt field is also a missing one, and its spelling is the better hint.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise BadRequest(_message(schema, first, prefix, whole)) from None


def unwrap(request: object, shared_numbers: Collection[str]) -> tuple[Any, list[str]]:
    """The inputs, and the names of the parameters and options that mean nothing to the task.

    The inputs come bare or under `inputs`, as they are or as a JSON string. A field in `shared_numbers` may come in
    `parameters`, and then goes into each item that lacks it.
    """
    if isinstance(request, str | bytes):
        request = parse_json("the request", request)
    if not isinstance(request, dict) or "inputs" not in request:
        return request, []
    envelope = validate(_Envelope, request, whole="the request")
    inputs = parse_json("inputs", envelope.inputs) if isinstance(envelope.inputs, str) else envelope.inputs
    for key in shared_numbers:
        if isinstance(value := envelope.parameters.pop(key, None), str):  # as a query string gives it
            value = parse_json(f"parameters.{key}", value)
        inputs = [_with(x, key, value) for x in inputs] if isinstance(inputs, list) else _with(inputs, key, value)
    others = (envelope.parameters | envelope.options).items()
    ignored = [key for key, value in others if value is not None and key not in _PLATFORM_OPTIONS]
    return inputs, [str(key)[:64] for key in ignored[:_MOST_KEYS]]


def _with(item: Any, key: str, value: object) -> Any:
    return {**item, key: value} if value is not None and isinstance(item, dict) and item.get(key) is None else item


def _message(schema: type[BaseModel], error: ErrorDetails, prefix: str, whole: str) -> str:
    path = [step for step in error["loc"] if step not in (_ONE, _MANY)]
    key = path.pop() if error["type"] == "extra_forbidden" else None
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    name = (prefix.removesuffix(".") + "".join(steps)).removeprefix(".") or whole
    owner = _DPPOSettings if "dppo" in path else _CanaryCase if "cases" in path else schema
    details = {"got": _kind_of(error["input"]), "key": reprlib.repr(key), "fields": ", ".join(owner.model_fields)}
    complaint = _COMPLAINTS.get(error["type"], "is not valid: {msg}")
    return f"{name} {complaint.format(msg=error['msg'], **details, **error.get('ctx', {}))}"


def _kind_of(value: object) -> str:
    """Quotes numbers only: anything else may be huge."""
    if type(value) in (int, float):
        return reprlib.repr(value)
    return _KINDS.get(type(value), type(value).__name__)

"""Every mixed-precision setting of a run, in one frozen value."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jmp_scale._autocast.settings import Fuse, Recompute, make_settings
from jmp_scale._common.settings import as_names, check_keys, check_version
from jmp_scale._memory.sizes import Size
from jmp_scale._precision.formats import number_format
from jmp_scale._precision.policy import MIXED, Policy, format_of, get_policy
from jmp_scale._precision.recipes import format_name
from jmp_scale._scaling.checks import check_bits, checked_max_norm, checked_skip_above
from jmp_scale._scaling.monitor import Monitoring, check_monitor
from jmp_scale._scaling.rule import LARGEST_SCALE
from jmp_scale._scaling.scales import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale
from jmp_scale._training.overrides import Overrides, formats_in

VERSION = 3
_PRESETS = (*(name.removeprefix("mixed_") for name in MIXED), "float32")
_KINDS: dict[str, Any] = {
    "none": NoOpLossScale,
    "static": StaticLossScale,
    "dynamic": DynamicLossScale,
}


def _settable(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _scale_to_dict(scale: LossScale) -> dict[str, Any]:
    values = {name: np.asarray(getattr(scale, name)).item() for name in _settable(scale)}
    if "max_loss_scale" in values:  # JSON has no infinity, and the scale stops here anyway.
        values["max_loss_scale"] = min(values["max_loss_scale"], LARGEST_SCALE)
    return {"kind": next(k for k, cls in _KINDS.items() if isinstance(scale, cls)), **values}


def _scale_from_dict(values: Mapping[str, Any]) -> LossScale:
    values = dict(values)
    kind = values.pop("kind", None)
    if kind not in list(_KINDS):
        raise ValueError(f"loss_scale needs a 'kind' from {list(_KINDS)}, got {kind!r}.")
    check_keys("loss_scale", values, _settable(_KINDS[kind]))
    return _KINDS[kind](**values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that `make_train_step` builds a step from.

    Attributes:
      compute_dtype: The format of matmul operands: a dtype, or a recipe such as `"int8"`.
      param_dtype: The format in which parameters are stored. No narrower than `compute_dtype`.
      loss_scale: A loss scale. None means a dynamic one if any matmul is in float16 without
        per-matmul scaling, and otherwise no scaling.
      per_matmul_scale: As in `autocast`.
      max_norm: The global norm to clip to, after accumulation; None for no clipping.
      recompute: As in `autocast`.
      master_weights: Whether narrow parameters get float32 master copies.
      accumulation_steps: How many finite micro-batches, one for each call, make an update.
      stability_stats: Whether the metrics hold all of `stats`, or only the loss and `finite`.
      monitor: Whether to keep per-layer gradient histories, for `layer_report`.
      skip_nonfinite: Whether bad steps are skipped. They are counted either way.
      enabled: If False, the step is plain float32 with no scaling, whatever the dtypes,
        widths and overrides say.
      overrides: As in `autocast`. It is kept as a read-only mapping, with formats by name.
      exempt: As in `Policy`. These parameters are not cast to `param_dtype` either.
      margin: As in `autocast`.
      keep: As in `autocast`.
      fuse: As in `autocast`.
      output_dtype: The format of the loss and of the auxiliary results.
      cast_outputs: As in `autocast`. If False, results keep the dtypes that the loss gave them.
      axis_name: As in `with_loss_scale`, for a step under `shard_map` with sharded parameters.
      master_bits: As in `with_loss_scale`. Under 32, it needs a 16-bit `param_dtype`.
      moment_bits: As in `with_loss_scale`.
      skip_above: As in `with_loss_scale`. With accumulation, it judges each micro-batch.
      exact_moments: As in `with_loss_scale`.
      memory: As in `autocast`. It is kept in bytes.

    Examples:
      >>> import jmp_scale as jms
      >>> config = jms.Config.preset("mixed", accumulation_steps=4)
      >>> jms.Config.from_json(config.to_json()) == config
      True
    """

    compute_dtype: Any = "float16"
    param_dtype: Any = "float32"
    loss_scale: LossScale | None = None
    per_matmul_scale: bool = False
    max_norm: float | None = 1.0
    recompute: Recompute = "elementwise"
    master_weights: bool = True
    accumulation_steps: int = 1
    stability_stats: bool = True
    monitor: Monitoring = False
    skip_nonfinite: bool = True
    enabled: bool = True
    # An older pickle lacks the fields below, and reads these defaults from the class.
    overrides: Mapping[str, Any] | None = None
    exempt: str | Sequence[str] = ()
    margin: int = 0
    keep: str | Sequence[str] = ()
    fuse: Fuse = "auto"
    output_dtype: Any = "float32"
    cast_outputs: bool = True
    axis_name: str | Sequence[str] | None = None
    master_bits: int = 32
    moment_bits: int = 32
    skip_above: float | None = None
    exact_moments: str | Sequence[str] = ()
    memory: Size | None = None

    def __post_init__(self) -> None:
        policy = Policy(self.param_dtype, self.compute_dtype, self.output_dtype, self.exempt)
        params, compute = number_format(policy.param_dtype), number_format(policy.compute_dtype)
        if params.bytes < max(compute.bytes, 2):
            raise ValueError(
                f"param_dtype {params.name} is narrower than compute_dtype {format_of(policy)} or "
                "than 16 bits. Store the parameters in float32."
            )
        if not isinstance(self.loss_scale, LossScale | None):
            raise TypeError(f"loss_scale must be a loss scale or None, got {self.loss_scale!r}.")
        if type(self.accumulation_steps) is not int or self.accumulation_steps < 1:
            raise ValueError(
                f"accumulation_steps must be 1 or more, got {self.accumulation_steps!r}."
            )
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise TypeError(f"{field.name} must be True or False, got {value!r}.")
        check_monitor(self.monitor, self.axis_name)
        check_bits(self.master_bits, self.moment_bits, self.master_weights)
        if self.master_bits < 32 and params.bytes != 2:
            raise ValueError(
                f"master_bits={self.master_bits} needs 16-bit parameters, but param_dtype is "
                f"{params.name}. Pass param_dtype='bfloat16', or leave master_bits at 32."
            )
        settings = make_settings(
            policy,
            self.per_matmul_scale,
            self.margin,
            self.overrides,
            self.recompute,
            self.keep,
            self.fuse,
            self.memory,
        )
        max_norm = checked_max_norm(self.max_norm)
        vars(self).update(
            param_dtype=params.name,
            compute_dtype=format_of(policy),
            max_norm=None if max_norm == np.inf else max_norm,
            overrides=Overrides(self.overrides) if self.overrides else None,
            exempt=policy.exempt,
            keep=as_names(self.keep, "keep"),
            output_dtype=number_format(policy.output_dtype).name,
            axis_name=None if self.axis_name is None else as_names(self.axis_name, "axis_name"),
            master_bits=int(self.master_bits),
            moment_bits=int(self.moment_bits),
            skip_above=checked_skip_above(self.skip_above, self.skip_nonfinite),
            exact_moments=as_names(self.exact_moments, "exact_moments"),
            memory=settings.memory,
        )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Config":
        """Returns the config for a named policy.

        Args:
          name: `"mixed"`, `"float32"`, or a policy such as `"mixed_bfloat16"`, whose `mixed_` may
            be left out. `"mixed"` picks for the attached device, and the config records what it
            picked. `"mixed_float16"` gets a dynamic loss scale, and the others need none.
          **changes: Other fields to set.
        """
        if name == "mixed":
            policy = get_policy(name)
            name = format_of(policy)
            changes = {"per_matmul_scale": policy.per_matmul_scale, **changes}
        dtype = str(name).removeprefix("mixed_")
        if dtype not in (*_PRESETS, *map(format_name, _PRESETS)):  # A tuner gives the full name.
            raise ValueError(f"Unknown preset {name!r}. Use one of {('mixed', *_PRESETS)}.")
        return cls.from_dict({"compute_dtype": dtype, **changes})

    def to_dict(self) -> dict[str, Any]:
        """Returns a versioned dict that JSON can hold."""
        values = {name: getattr(self, name) for name in _settable(self)}
        return {
            "version": VERSION,
            **{name: list(v) if isinstance(v, tuple) else v for name, v in values.items()},
            "loss_scale": self.loss_scale and _scale_to_dict(self.loss_scale),
            "overrides": self.overrides and dict(self.overrides),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Reads a dict from `to_dict`, or one with only the keys that differ from the defaults."""
        if isinstance(values, Mapping):
            check_version("The config", values.get("version", VERSION), VERSION)
        check_keys("The config", values, ["version", *_settable(cls)])
        fields = {key: value for key, value in values.items() if key != "version"}
        if isinstance(fields.get("loss_scale"), Mapping):
            fields["loss_scale"] = _scale_from_dict(fields["loss_scale"])
        return cls(**fields)

    def to_json(self) -> str:
        """Returns `to_dict` as JSON."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> "Config":
        """Reads what `from_dict` does, from JSON."""
        try:
            return cls.from_dict(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"The config is truncated, or not JSON: {error}") from None


def policy_of(config: Config) -> Policy:
    if not config.enabled:
        return Policy("float32", "float32", "float32")
    return Policy(config.param_dtype, config.compute_dtype, config.output_dtype, config.exempt)


def scale_of(config: Config) -> LossScale:
    if config.enabled and config.loss_scale is not None:
        return config.loss_scale
    formats = {config.compute_dtype, *formats_in(config.overrides or {})}
    needs_one = config.enabled and "float16" in formats and not config.per_matmul_scale
    return DynamicLossScale() if needs_one else NoOpLossScale()

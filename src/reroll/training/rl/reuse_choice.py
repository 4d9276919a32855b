"""Which reuse rule a run trains under, and which other options that rule chooses for it."""

from dataclasses import dataclass

from reroll.algorithms.auto import Auto
from reroll.algorithms.earned_reuse import EarnedReuse
from reroll.algorithms.reuse import DriftBudget, EssBudget, Fixed, KlBudget, ReuseRule, Scheduled
from reroll.options.training import TrainOptions
from reroll.reuse_setting import ReuseSetting
from reroll.runs.folder import Run
from reroll.runs.migrations import migrated_reuse
from reroll.terminal import log

_FRUGAL_SHARE_OF_PASSES = 1 / 2


@dataclass(frozen=True)
class ReuseChoice:
    setting: ReuseSetting
    sets_rate: bool
    ratio: str

    @classmethod
    def of(cls, options: TrainOptions, previous: Run | None) -> "ReuseChoice":
        """Settle what the options leave open. A run that resumes `previous` keeps what was settled when that began."""
        setting = _setting(options, previous)
        is_rate_open = setting.kind == "auto" and options.lr is None
        was_rate_open = previous is not None and "lr" in previous.info.get("auto_chooses", [])
        sets_rate = is_rate_open and (previous is None or was_rate_open)
        if was_rate_open and options.lr is None and not sets_rate:
            log.warning(
                "Only `auto` chooses the rate, so from now on it is the default, which may be far higher. "
                "To keep the last one of metrics.jsonl, pass it as --lr."
            )

        if "ratio" in options.model_fields_set:
            ratio: str = options.ratio
        elif previous is not None and previous.info["command"] == options.command:
            ratio = previous.info["options"]["ratio"]
        else:
            # A whole completion's ratio would carry the drift, and in bf16 the rounding errors, of all its tokens.
            ratio = "token" if sets_rate else options.ratio
        return cls(setting, sets_rate, ratio)

    @property
    def auto_chooses(self) -> list[str]:
        """The options that `auto` goes on choosing while the run trains, as run.json records them."""
        if self.setting.kind != "auto":
            return []
        return ["reuse", "lr"] if self.sets_rate else ["reuse"]

    def rule(self, options: TrainOptions) -> ReuseRule:
        """Build the rule that the setting stands for."""
        setting = self.setting
        match setting.kind:
            case "auto" if self.sets_rate:
                return _auto(options)
            case "auto":
                return EarnedReuse(options.max_reuse, lr_boost=options.lr_boost)
            case "drift":
                return DriftBudget(options.max_reuse, budget=setting.limit)
            case "count":
                return Fixed(setting.first_count)
            case "schedule":
                return Scheduled(setting.first_count, setting.last_count)
            case "ess":
                return EssBudget(min_ess=setting.limit, max_reuse=options.max_reuse)
            case "kl":
                return KlBudget(ceiling=setting.limit, max_reuse=options.max_reuse)


def _auto(options: TrainOptions) -> Auto:
    """Build the rule that sets the rate too."""
    rule = Auto(options.max_reuse, lr_boost=options.lr_boost)
    if options.algorithm == "frugal":
        rule.share_of_passes = _FRUGAL_SHARE_OF_PASSES
    if not options.warmup_updates:
        rule.warm_up()
    return rule


def _setting(options: TrainOptions, previous: Run | None) -> ReuseSetting:
    """Return `reuse` as the release that began a run read it, unless `reroll resume` has passed it."""
    is_steered = options.is_steered and "reuse" in options.model_fields_set
    if previous is None or is_steered:
        return options.reuse
    return migrated_reuse(options.reuse, previous.info)

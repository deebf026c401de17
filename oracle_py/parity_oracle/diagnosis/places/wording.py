"""Says what the fields that fit have in common."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...engine.structure import is_within
from ..context import StageContext
from . import rules
from .fields import Field, LowRankField, Shape
from .joint import Joint
from .objective import REROUTED
from .sites import Kind

# A number is taken as not zero from this many times its variance.
SIGNIFICANT = 9.0
# A rule may leave out this part of a field's effect, and fewer parts may leave this much unexplained.
LEFT_OUT = 0.03
FRACTIONS = {2: ("half", "two"), 4: ("quarter", "four"), 8: ("eighth", "eight")}
ADAPTER = "such as a LoRA adapter that is missing or wrongly scaled"


def _extent(field: Field, axis: int, variance: float, rule_for: Callable[[Tensor], rules.Rule]) -> str | None:
    """The rows, or with axis 0 the channels, outside which a field would have shown and does not."""
    effects, reach = (field.reach * field.numbers.square()).sum(axis), field.reach.sum(axis)
    chance = variance * (field.reach > 0).sum(axis)
    is_clear = effects > SIGNIFICANT * chance
    expected = reach * effects[is_clear].sum() / reach[is_clear].sum()
    is_absent = (expected > SIGNIFICANT * chance) & (effects < LEFT_OUT * expected + 2 * chance)
    is_absent |= (reach == 0) & (field.shape is Shape.FREE)
    benefits = ((is_clear & ~is_absent).double() * 8 - is_absent.double() * 2) * rules.PRICE_OF_A_BIT
    repeats = 1 if axis else field.site.width // field.size[1]
    rule = rule_for(benefits.repeat_interleave(repeats))
    outside = ~rule.members[::repeats]
    is_whole = effects[outside].sum() <= LEFT_OUT * effects.sum() + 2 * chance[outside].sum()
    is_telling = outside.float().mean() > (0.75 if rule.is_a_list else 0.1)
    return rule.words if is_whole and is_telling else None


def _fewest_parts(field: Field, variance: float) -> int:
    """A row that went to other experts has wild numbers, so the rows that fit worst are left out."""
    numbers, reach, parts = field.numbers, field.reach, field.size[1]
    effects = (reach * numbers.square()).sum(1)
    spared = int(REROUTED * (effects > SIGNIFICANT * variance * parts).sum())
    for count in (count for count in range(1, parts) if parts % count == 0):
        grouped, weights = (one.unflatten(1, (count, -1)) for one in (numbers, reach))
        means = (grouped * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True).clamp(min=1e-30)
        unexplained, rows = (weights * (grouped - means).square()).sum((1, 2)).sort(descending=True)
        if unexplained[spared:].sum() <= LEFT_OUT * effects[rows[spared:]].sum() + 2 * variance * field.count:
            return count
    return parts


def _other_experts(field: Field, router: str) -> str | None:
    own, labels = field.slopes.value, field.site.labels
    weights, count = own + field.numbers * field.rows.members[:, None], int((own != 0).sum(1).max())
    best, picks = weights.topk(count)
    is_picked = torch.zeros_like(own, dtype=torch.bool).scatter(1, picks, True)
    is_clear = weights.abs().masked_fill(is_picked, 0).amax(1) < 0.5 * best[:, -1]
    differs = (is_picked != (own != 0)).any(1) & labels.is_real
    if is_clear[labels.is_real].float().mean() < 0.75:
        return None
    if not differs.any():
        return f"{router} gives each row to the reference's experts, but with other weights"
    if not (differs & is_clear).any():
        return None
    row = int((differs & is_clear).int().argmax())
    added, dropped = (
        one[row].nonzero().flatten().tolist() for one in (is_picked & (own == 0), ~is_picked & (own != 0))
    )
    place = f"{labels.unit} {int(labels.position[row])}"
    place += f" of sequence {int(labels.sequence[row])}" if labels.sequences > 1 else ""
    return (
        f"{router} chooses other experts in {int(differs.sum())} of {int(labels.is_real.sum())} rows. At {place} "
        f"it takes {rules.listed('expert', added)}, and the reference {rules.listed('expert', dropped)}"
    )


def _alone(field: Field, title: str, variance: float, router: str, with_rows: bool) -> str | None:
    site, parts = field.site, field.size[1]
    channels = _extent(field, 0, variance, lambda one: rules.for_channels(one, site.noun, site.head))
    what = f"{channels} of {title}" if channels else title
    is_by_row = with_rows and field.shape in (Shape.ROW_GAINS, Shape.PART_GAINS)
    rows = _extent(field, 1, variance, lambda one: rules.for_rows(one, site.labels)) if is_by_row else None
    within = f", in {rows}" if rows else ""
    if isinstance(field, LowRankField):
        change = f"a low-rank change of its weight, {ADAPTER}"
        return f"{title} is off by a matrix whose rank is about {field.rank}, as from {change}"
    if field.shape is Shape.FREE and site.kind is Kind.ROUTING:
        return _other_experts(field, router)
    if site.kind is Kind.TILES:
        return f"{title} has its own wrong weight, as when a kernel joins its partial results wrongly"
    if field.shape is Shape.FREE and site.kind in (Kind.OPERAND, Kind.CACHE):
        perhaps = " and perhaps later ones" if site.kind is Kind.CACHE else ""
        return f"the error comes through {what}, in {field.rows.words}{perhaps}"
    if field.shape is Shape.FREE:
        return f"the error comes through {what}" if channels else None
    if field.shape is Shape.OFFSETS:
        return f"every row has the same offset in {what}, as from a wrong bias"
    if field.shape is Shape.CHANNEL_GAINS:
        return f"each {site.noun} has its own wrong scale in {what}"
    if site.kind is Kind.SIGHT:
        return f"attention gives a wrong weight to {title}{within}"
    count = _fewest_parts(field, variance)
    if count == 1:
        return f"each row has its own wrong scale in {title}{within}"
    sharded = f", as if sharded {FRACTIONS[count][1]} ways" if count in FRACTIONS else ""
    if site.head and count == parts:
        return f"each {site.head[1]} of each row has its own wrong scale in {what}{within}"
    part = FRACTIONS[count][0] if count in FRACTIONS else f"of {count} parts"
    return f"each {part} of the row has its own wrong scale in {what}{within}{sharded}"


def shared_by(fields: list[Field], context: StageContext, noise: float) -> str | None:
    """The first is the best. `noise` is one element's."""
    best = fields[0]
    variance = (noise * max(1.0, best.left)) ** 2
    router = f"the router {context.spelt(context.routers)}" if len(context.routers) == 1 else "the router"
    if all(field.site.kind is Kind.TILES and field.site.path == best.site.path for field in fields):
        # Smaller tiles fit whatever larger ones do.
        fields = [best]
    if best.site.kind is Kind.ROUTING or all(field.shape is best.shape for field in fields):
        titles = list(dict.fromkeys(field.site.title for field in fields if field.shape is best.shape))
        for with_rows in (True, False) if len(titles) <= 3 else ():
            if (
                len({_alone(field, "", variance, router, with_rows) for field in fields if field.shape is best.shape})
                == 1
            ):
                return _alone(best, " or ".join(titles), variance, router, with_rows)
    inner = (path for path in context.span if path and path != context.tap.module)
    common = next((path for path in inner if all(is_within(field.site.path, path) for field in fields)), None)
    return f"the error arises in {context.spelt([common])}" if common else None


def of_joints(joints: list[Joint], context: StageContext) -> str:
    if joints[0].fields[0].shape is Shape.OFFSETS:
        return "the error fits the same offset in every row of some matrices' outputs, as from wrong biases"
    names = (context.spelt([field.site.path for field in joint.fields]) for joint in joints)
    if joints[0].fields[0].shape is Shape.ROW_GAINS:
        return f"each row has its own wrong scale in the outputs of {', or of '.join(names)}"
    return f"the error fits a low-rank change of the weights of {', or of '.join(names)}, {ADAPTER}"

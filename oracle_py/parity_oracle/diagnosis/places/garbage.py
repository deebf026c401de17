"""Keys and values that hold garbage, as a stale page does."""

from . import rules
from .extent import Extent
from .fields import Field, Shape, is_checkable
from .labels import RowLabels
from .objective import Objective
from .patches import patch_of
from .sites import Kind, Site

# The wrong rows are at least this many times the keys that are to explain them.
FEW = 3


def first_wrong_pages(site: Site, stage: RowLabels, extent: Extent) -> dict[int, rules.Rule]:
    """By size. Under a causal mask, a wrong key first shows in its own row."""
    wrong = stage.position[extent.rows.members & stage.is_real]
    return rules.pages_from(int(wrong.min()), stage) if site.labels is stage else {}


def garbage_fields(fields: list[Field], stage: RowLabels, extent: Extent, objective: Objective) -> list[Field]:
    """Any change of the first wrong page, or of the rows that a fit of their gains has found lost."""
    found = []
    for gains in fields:
        site = gains.site
        if gains.shape is not Shape.ROW_GAINS or site.kind not in (Kind.OPERAND, Kind.CACHE):
            continue
        chosen = [*first_wrong_pages(site, stage, extent).values()] if site.kind is Kind.CACHE else []
        lost = patch_of(gains, objective.metric.element_noise)
        if lost and not lost.is_a_list and not any(page.members.equal(lost.rows.members) for page in chosen):
            chosen.append(lost.rows)
        # Free keys can mimic much. So they must be few, and the rows before them must show that the fault starts there.
        few = [rows for rows in chosen if FEW * rows.members.sum() <= extent.rows.members.sum()]
        few = [rows for rows in few if site.kind is Kind.OPERAND or extent.rows.words]
        found += [Field(site, gains.slopes, Shape.FREE, site.width, rows) for rows in few]
    return [field for field in found if is_checkable(field, objective)]

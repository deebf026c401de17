//! What a gate says of a known breach's `at_most` and `cause`.

use crate::plan::{BreachSize, KnownBreach, ListedBreach, Num, Report};

/// A floor differs a little from one CPU to the next, so the bound that is proposed leaves room.
const HEADROOM: f64 = 2.0;

fn described(size: BreachSize) -> String {
    match size {
        BreachSize::Floors(floors) => format!("is {} its noise floor", Num(floors).multiple()),
        BreachSize::WrongElements(1) => "has 1 wrong element".into(),
        BreachSize::WrongElements(count) => format!("has {count} wrong elements"),
        BreachSize::Unmeasured => "has no size that can be measured".into(),
    }
}

/// As TOML spells it. A number of floors is rounded up to two digits.
fn proposed(size: BreachSize) -> String {
    match size {
        BreachSize::Floors(floors) => {
            let bound = (floors * HEADROOM).max(1.0);
            let step = 10_f64.powf((bound.log10().floor() - 1.0).max(0.0));
            let bound = (bound / step).ceil() * step;
            // TOML's integers end at 2^63.
            if bound < 1e15 { format!("{bound}") } else { format!("{bound:.1e}") }
        }
        BreachSize::WrongElements(count) => count.to_string(),
        BreachSize::Unmeasured => "inf".into(),
    }
}

fn advice(entry: &KnownBreach, listed: &[ListedBreach<'_>]) -> Option<String> {
    let mut excused = listed.iter().filter(|listed| std::ptr::eq(listed.entry, entry));
    let largest = excused.clone().max_by(|a, b| a.size.figure().total_cmp(&b.size.figure()))?;
    if entry.at_most.is_none() {
        return Some(format!(
            "The known breach at {} has no bound, so it would hide a worse one. Today {} {}. Add this line to its entry: `at_most = {}`",
            entry.stage,
            largest.stage,
            described(largest.size),
            proposed(largest.size)
        ));
    }
    (entry.cause.is_some() && excused.all(|listed| listed.has_its_cause().is_none())).then(|| {
        format!(
            "The known breach at {} states a cause, but none was looked for there: only a run's first breach is \
             diagnosed, and only against the live oracle. Remove `cause` from its entry.",
            entry.stage
        )
    })
}

/// For the entries that cannot tell their own breach from a worse one.
pub fn what_to_mend(report: &Report, known: &[KnownBreach]) -> Option<String> {
    let listed = report.listed_breaches(known);
    let advice: Vec<String> = known.iter().filter_map(|entry| advice(entry, &listed)).collect();
    (!advice.is_empty()).then(|| advice.join(" "))
}

/// For a breach that an entry names and does not excuse.
pub fn how_it_differs(report: &Report, known: &[KnownBreach], case: &str, stage: &str) -> Option<String> {
    let listed = report.listed_breaches(known);
    let listed = listed.iter().find(|listed| (listed.case, listed.stage) == (case, stage))?;
    let difference = match listed.entry.at_most.filter(|_| listed.has_grown()) {
        Some(Num(bound)) => format!("it {}, and the entry accepts at most {bound}", described(listed.size)),
        None => format!("its cause is not confirmed as `{}`", listed.entry.cause.as_deref()?),
    };
    let cause = listed.breach.and_then(|breach| breach.cause.as_ref()).filter(|cause| cause.confirmed);
    let cause = cause.map(|cause| format!(" Cause (confirmed): {}.", cause.detail)).unwrap_or_default();
    Some(format!("{stage} is not the known breach ({}): {difference}.{cause}", listed.entry.reason))
}

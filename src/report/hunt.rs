//! What a hunt tried, as every writer words it.

use super::counted;
use crate::plan::{Hunt, Status};

/// Beyond this many edges, a line gives their number.
const NAMED_EDGES: usize = 6;

impl Hunt {
    /// As in "412 inputs, reaching 71 of 74 edges".
    pub(super) fn extent(&self) -> String {
        let reached = self.edges.iter().filter(|edge| edge.status != Status::NotRun).count();
        format!(
            "{}, reaching {reached} of {}",
            counted(self.inputs, "input"),
            counted(self.edges.len(), "edge")
        )
    }

    pub(super) fn clean_finding(&self) -> String {
        let varies = " The port is not deterministic: one input had two answers, both within rounding.";
        format!(
            "The hunt found no fault in {}.{}",
            self.extent(),
            if self.is_deterministic { "" } else { varies }
        )
    }

    /// The edges of each kind that have this status.
    fn listed(&self, status: Status) -> Vec<String> {
        let edges: Vec<_> = self.edges.iter().filter(|edge| edge.status == status).collect();
        let mut kinds: Vec<&str> = Vec::new();
        edges.iter().for_each(|edge| kinds.extend((!kinds.contains(&&*edge.kind)).then_some(&*edge.kind)));
        let of_kind = |kind: &str| {
            let labels: Vec<&str> =
                edges.iter().filter(|edge| edge.kind == kind).map(|edge| &*edge.label).collect();
            match labels[..] {
                [first, .., last] if labels.len() > NAMED_EDGES => {
                    format!("{kind} {first} to {last} ({})", labels.len())
                }
                _ => format!("{kind} {}", labels.join(", ")),
            }
        };
        kinds.into_iter().map(of_kind).collect()
    }

    pub(super) fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(found) = &self.found {
            remarks.push(format!("input {} of the hunt failed: {found}", self.inputs));
            remarks.extend(self.smallest.as_ref().map(|input| {
                format!("smallest.safetensors has the smallest that was found to fail, for --inputs to replay: {input}")
            }));
            return remarks;
        }
        for (title, status) in [("edges reached", Status::Pass), ("edges not reached", Status::NotRun)] {
            let edges = self.listed(status);
            remarks.extend((!edges.is_empty()).then(|| format!("{title}: {}", edges.join("; "))));
        }
        if self.dismissed > 0 {
            let count = counted(self.dismissed, "input");
            remarks.push(format!(
                "{count} breached a limit, and did not again on fresh tokens of the same shape"
            ));
        }
        if self.skipped > 0 {
            remarks.push(format!(
                "{} could not be made or judged, and did not count",
                counted(self.skipped, "input")
            ));
        }
        remarks
    }
}

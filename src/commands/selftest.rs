//! `parity selftest`: every fault and the honest runs, scored beside the rules in common use.

use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;

use super::Context;
use super::options::{ModelArgs, PortArgs, VerdictArgs};
use super::run::{self, RunArgs};
use crate::error::{Result, refuse};
use crate::files::{folders, text::wildcard_matches};
use crate::plan::{Report, StageReport, Verdict};
use crate::ports::iree::SpecOptions;
use crate::ports::iree::families::{FAMILIES, Family};
use crate::ports::iree::faults::{FAULTS, Fault, Kind};
use crate::ports::iree::fixture::{DEFAULT_GEOMETRY, Fixture};
use crate::report::say;
use crate::tensor::DType;

const SCHEMA: u32 = 1;
const LEAST_COSINE: f64 = 0.99;
const LARGEST_LOGIT_NMSE: f64 = 0.01;
/// As in AWS Neuron's tests. The noise floor stands for the baseline's error, which it is never below.
const MOST_BASELINES: f64 = 1.2;
const RULES: [&str; 5] = ["allclose", "baseline", "cosine", "logit_nmse", "tokens"];

#[derive(Args, Debug)]
pub struct SelftestArgs {
    /// Only this family; may be repeated
    #[arg(long = "family", value_name = "F")]
    families: Vec<String>,
    /// Only this fault, and no honest run; may be repeated
    #[arg(long = "fault", value_name = "NAME")]
    faults: Vec<String>,
    /// The fixtures' geometry
    #[arg(long, default_value = DEFAULT_GEOMETRY, value_name = "NAME")]
    geometry: String,
    /// Print the score as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    family: &'static str,
    dtype: DType,
    /// `None` for an honest run.
    fault: Option<&'static str>,
    kind: Option<Kind>,
    verdict: Verdict,
    caught: bool,
    stage: Option<String>,
    expected_stage: Option<String>,
    right_stage: bool,
    /// The confirmed cause.
    cause: Option<String>,
    cause_named: bool,
    wrong_cause: bool,
    /// Whether each rule in common use objects to the same tensors.
    rules: BTreeMap<&'static str, bool>,
}

/// Each fault that applies to a family's fixture, with the first stage that it corrupts.
pub fn applicable(family: &'static Family, geometry: &str) -> Result<Vec<(&'static Fault, String)>> {
    let checkpoint = Fixture { family, geometry, seed: 0 }.checkpoint(false)?;
    let mut spec = family.read(&checkpoint, SpecOptions::default())?;
    family.tie_head(&mut spec, &checkpoint, |_| false)?;
    Ok(FAULTS.iter().filter_map(|fault| Some((fault, (fault.first_stage)(&spec)?))).collect())
}

/// The rules see the chained run of the case that exposed the fault, or of every honest case.
/// Tensors of another shape cannot be compared at all, which counts as caught by each.
fn common_rules(report: &Report) -> BTreeMap<&'static str, bool> {
    let cases = report
        .cases
        .iter()
        .filter(|case| report.first_breach.as_ref().is_none_or(|breach| breach.case == case.name));
    let any =
        |objects: &dyn Fn(&StageReport) -> bool| cases.clone().flat_map(|case| &case.stages).any(objects);
    let misshapen = report.first_breach.as_ref().is_some_and(|breach| breach.flat_index.is_none());
    let objections = [
        any(&|stage| stage.gate.as_ref().is_some_and(|gate| gate.misses > 0)),
        any(&|stage| {
            let errors = stage.own_error.zip(stage.noise_floor);
            errors.is_some_and(|(own, floor)| own.0.is_nan() || own.0 > MOST_BASELINES * floor.0)
        }),
        any(&|stage| {
            stage.id.holds.is_layer()
                && stage.cosine.is_some_and(|cosine| cosine.0.is_nan() || cosine.0 <= LEAST_COSINE)
        }),
        any(&|stage| {
            stage.id.holds.is_logits()
                && stage
                    .total_error
                    .is_some_and(|error| error.0.is_nan() || error.0.powi(2) >= LARGEST_LOGIT_NMSE)
        }),
        cases
            .clone()
            .flat_map(|case| &case.answers)
            .flat_map(|answer| &answer.steps)
            .any(|step| step.chained != Some(step.token)),
    ];
    RULES.into_iter().zip(objections.map(|objects| objects || misshapen)).collect()
}

fn score(
    family: &'static Family,
    geometry: &str,
    dtype: DType,
    fault: Option<(&'static Fault, String)>,
) -> Result<Row> {
    let ((fault, expected_stage), scratch) = (fault.unzip(), folders::scratch()?);
    let args = RunArgs {
        model: ModelArgs {
            family: Some(family.name.into()),
            geometry: Some(geometry.into()),
            ..ModelArgs::default()
        },
        port_args: PortArgs { dtype: Some(dtype), ..PortArgs::default() },
        verdict: VerdictArgs { out: Some(scratch.path().to_owned()), ..VerdictArgs::default() },
        fault: fault.map(|fault| fault.name.into()),
        ..RunArgs::default()
    };
    let report = run::run(&args, &Context { is_quiet: true, is_scored: true, ..Context::default() })?;
    let stage = report.first_breach.as_ref().map(|breach| breach.stage.clone());
    let cause = report
        .first_breach
        .as_ref()
        .and_then(|breach| breach.cause.clone())
        .filter(|cause| cause.confirmed)
        .map(|cause| cause.name);
    let cause_named = cause.is_some() && cause.as_deref() == fault.map(|fault| fault.name);
    Ok(Row {
        family: family.name,
        dtype,
        fault: fault.map(|fault| fault.name),
        kind: fault.map(|fault| fault.kind),
        verdict: report.verdict,
        caught: report.verdict == Verdict::Fail,
        right_stage: expected_stage
            .as_ref()
            .zip(stage.as_ref())
            .is_some_and(|(pattern, stage)| wildcard_matches(pattern, stage).is_some()),
        wrong_cause: cause.is_some() && !cause_named,
        rules: common_rules(&report),
        stage,
        expected_stage,
        cause,
        cause_named,
    })
}

fn line(columns: [&str; 7]) -> String {
    let [family, fault, dtype, outcome, stage, cause, rules] = columns;
    format!(
        "{}\n",
        format!("{family:<11} {fault:<28} {dtype:<5} {outcome:<11} {stage:<34} {cause:<12} {rules}")
            .trim_end()
    )
}

impl Row {
    fn is_right(&self) -> bool {
        if self.fault.is_some() {
            self.caught && self.right_stage && !self.wrong_cause
        } else {
            self.verdict == Verdict::Pass
        }
    }

    fn line(&self) -> String {
        let outcome = match (self.fault, self.verdict) {
            (Some(_), Verdict::Fail) => "caught",
            (Some(_), _) => "MISSED",
            (None, Verdict::Pass) => "passes",
            (None, _) => "FALSE ALARM",
        };
        let stage = self.stage.clone().unwrap_or_default()
            + if self.caught && !self.right_stage { " (WRONG STAGE)" } else { "" };
        let cause = if self.wrong_cause {
            "WRONG CAUSE"
        } else if self.cause_named {
            "named"
        } else {
            "-"
        };
        let rules: Vec<&str> = RULES.into_iter().filter(|rule| self.rules[rule]).collect();
        line([
            self.family,
            self.fault.unwrap_or("(honest)"),
            self.dtype.name(),
            outcome,
            &stage,
            cause,
            &rules.join(" "),
        ])
    }
}

/// Whether every fault was caught where it should be, with no wrong cause and no false alarm.
pub fn run(args: &SelftestArgs) -> Result<bool> {
    let named = args.families.iter().map(|name| Family::named(name)).collect::<Result<Vec<_>>>()?;
    args.faults.iter().try_for_each(|name| Fault::named(name).map(drop))?;
    let show = |text: String| args.json || say(text);
    show(line(["family", "fault", "dtype", "outcome", "first breach", "cause", "common rules that object"]));
    let mut rows = Vec::new();
    for family in if named.is_empty() { FAMILIES.to_vec() } else { named } {
        let honest = [DType::F32, DType::Bf16, DType::F16]
            .into_iter()
            .filter(|_| args.faults.is_empty())
            .map(|dtype| (dtype, None));
        let faults = applicable(family, &args.geometry)?
            .into_iter()
            .filter(|(fault, _)| args.faults.is_empty() || args.faults.iter().any(|name| name == fault.name));
        for (dtype, fault) in honest.chain(faults.map(|fault| (fault.0.dtype, Some(fault)))) {
            let row = score(family, &args.geometry, dtype, fault)?;
            show(row.line());
            rows.push(row);
        }
    }
    if rows.is_empty() {
        refuse!(
            "none of those faults applies to those families. `parity faults` lists the families for each."
        );
    }

    let count = |is_faulty: bool, test: &dyn Fn(&Row) -> bool| {
        rows.iter().filter(|row| row.fault.is_some() == is_faulty && test(row)).count()
    };
    let (faults, honest, functions) = (
        count(true, &|_| true),
        count(false, &|_| true),
        count(true, &|row| row.kind == Some(Kind::Function)),
    );
    let (caught, false_alarms) = (count(true, &|row| row.caught), count(false, &|row| !row.is_right()));
    let (right_stage, wrong_causes) =
        (count(true, &|row| row.right_stage), count(true, &|row| row.wrong_cause));
    let named = count(true, &|row| row.kind == Some(Kind::Function) && row.cause_named);
    let rules =
        RULES.map(|rule| (rule, count(true, &|row| row.rules[rule]), count(false, &|row| row.rules[rule])));
    let mut summary = format!("\n{:<12} {:>14} {:>14}\n", "rule", "faults caught", "false alarms");
    for (rule, caught, alarms) in [("parity", caught, false_alarms)].into_iter().chain(rules) {
        summary += &format!(
            "{rule:<12} {:>14} {:>14}\n",
            format!("{caught} of {faults}"),
            format!("{alarms} of {honest}")
        );
    }
    show(format!(
        "{summary}\nAt the right stage: {right_stage} of {faults}. Cause named: {named} of {functions} faults of function. Wrong causes: {wrong_causes}.\n"
    ));
    if args.json {
        let rules: serde_json::Map<_, _> = rules
            .into_iter()
            .map(|(rule, caught, alarms)| {
                (rule.to_owned(), serde_json::json!({"caught": caught, "false_alarms": alarms}))
            })
            .collect();
        let totals = serde_json::json!({
            "faults": faults, "caught": caught, "right_stage": right_stage, "function_faults": functions, "cause_named": named,
            "wrong_causes": wrong_causes, "honest_runs": honest, "false_alarms": false_alarms, "rules": rules,
        });
        say(format!("{:#}\n", serde_json::json!({"schema": SCHEMA, "totals": totals, "runs": rows})));
    }
    Ok(rows.iter().all(Row::is_right))
}

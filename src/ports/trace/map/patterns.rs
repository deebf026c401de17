//! The patterns of a map's rules, in which `*` stands for any text.

use std::collections::BTreeMap;

use unicode_normalization::UnicodeNormalization;

use crate::files::text::wildcard_matches;

pub type Rules<T> = BTreeMap<String, T>;

/// A name without its `step.N.`.
pub fn without_step(name: &str) -> &str {
    let numbered = name.strip_prefix("step.").and_then(|rest| rest.split_once('.'));
    numbered.filter(|(number, _)| number.parse::<u32>().is_ok()).map_or(name, |(_, rest)| rest)
}

/// The more of a pattern is spelled out, the earlier it is tried.
pub fn specificity(pattern: &str) -> usize {
    pattern.chars().filter(|&c| c != '*').count()
}

/// What each `*` stood for, and the `step.N.` that the pattern left out.
pub fn matches<'n>(pattern: &str, name: &'n str) -> Option<(Vec<String>, &'n str)> {
    // A map of many names compares each with each, so most pairs must be told apart at once.
    if pattern.is_ascii() && !name.ends_with(pattern.trim().rsplit('*').next().unwrap_or_default()) {
        return None;
    }
    // Editors differ in how they store an accent.
    let composed = |text: &str| text.nfc().collect::<String>();
    let (pattern, bare) = (composed(pattern.trim()), without_step(name));
    let in_any_step = wildcard_matches(&pattern, &composed(bare))
        .map(|captures| (captures, &name[..name.len() - bare.len()]));
    in_any_step.or_else(|| wildcard_matches(&pattern, &composed(name)).map(|captures| (captures, "")))
}

pub fn most_specific<'m, T>(rules: &'m Rules<T>, name: &str) -> Option<(&'m String, &'m T)> {
    let matching = rules.iter().filter(|(pattern, _)| matches(pattern, name).is_some());
    matching.max_by_key(|(pattern, _)| specificity(pattern))
}

/// What `target` makes of a name that `pattern` matches. Each `*` takes what one of the pattern's stood
/// for; `{*}` takes it as a number, and `{*-1}` as that number less one.
pub fn filled(target: &str, pattern: &str, name: &str) -> Option<String> {
    let (captures, step) = matches(pattern, name)?;
    let (mut name, mut rest) = (step.to_owned(), target.trim());
    for capture in captures {
        let Some((before, after)) = rest.split_once('*') else { break };
        match before.strip_suffix('{').zip(after.split_once('}')) {
            Some((before, (offset, after))) => {
                let offset: i64 = if offset.is_empty() { 0 } else { offset.replace(' ', "").parse().ok()? };
                let number = capture.parse::<u32>().ok()?.checked_add_signed(offset.try_into().ok()?)?;
                (name, rest) = (format!("{name}{before}{number}"), after);
            }
            None => (name, rest) = (format!("{name}{before}{capture}"), after),
        }
    }
    Some(name + rest)
}

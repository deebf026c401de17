//! What holds for the values of any model's settings files, whoever goes on to read them.

use serde_json::Value;

use super::Section;
use crate::error::Result;
use crate::limits;

/// A key with one of these words may hold any text, digits too.
const WORDS_OF_TEXT: [&str; 19] = [
    "version",
    "revision",
    "commit",
    "hash",
    "date",
    "name",
    "names",
    "path",
    "tag",
    "label",
    "labels",
    "id2label",
    "prompt",
    "prefix",
    "suffix",
    "template",
    "strings",
    "pattern",
    "description",
];
const LAST_WORDS_OF_TEXT: [&str; 3] = ["token", "type", "format"];
const LAST_WORDS_OF_SIZES: [&str; 17] = [
    "size",
    "sizes",
    "dim",
    "dims",
    "width",
    "channels",
    "heads",
    "head",
    "experts",
    "embeddings",
    "positions",
    "rank",
    "inner",
    "embd",
    "ff",
    "model",
    "kv",
];
const LAST_WORDS_OF_DEPTHS: [&str; 4] = ["layers", "layer", "depth", "depths"];

/// The value itself, or all that its lists hold.
fn members(value: &Value) -> Vec<&Value> {
    value.as_array().map_or_else(|| vec![value], |list| list.iter().flat_map(members).collect())
}

/// Visits each value under its key, in every nested object that `is_wanted`.
fn each_value(
    section: &Section,
    is_wanted: fn(&str) -> bool,
    visit: &dyn Fn(&Section, &str, &Value) -> Result<()>,
) -> Result<()> {
    for (key, value) in section.values().iter().filter(|(key, _)| is_wanted(key)) {
        for member in members(value) {
            match member.as_object() {
                Some(nested) => each_value(&section.nested(key, nested.clone()), is_wanted, visit)?,
                None => visit(section, key, member)?,
            }
        }
    }
    Ok(())
}

fn last_word(key: &str) -> &str {
    key.rsplit('_').next().unwrap_or(key)
}

/// Python would fail on `"1e-5"` far from the file, and would take `"false"` for true.
pub fn refuse_quoted(section: &Section) -> Result<()> {
    let holds_no_text = |key: &str| {
        !key.split('_').any(|word| WORDS_OF_TEXT.contains(&word))
            && !LAST_WORDS_OF_TEXT.contains(&last_word(key))
    };
    each_value(section, holds_no_text, &|section, key, value| {
        let text = value.as_str().unwrap_or_default().trim().to_lowercase();
        let is_number = text.parse().is_ok_and(f64::is_finite);
        section.check(!is_number, key, "that is a number typed as text. Remove the quotes")?;
        let is_switch = ["true", "false"].contains(&text.as_str());
        section.check(!is_switch, key, format_args!("that is text. Write {text}, without quotes"))
    })
}

/// A model's class builds whatever its config says, before it looks at a weight.
pub fn refuse_oversized(config: &Section) -> Result<()> {
    each_value(config, |_| true, &|section, key, value| {
        let limit = match last_word(key) {
            word if LAST_WORDS_OF_DEPTHS.contains(&word)
                && !key.contains("_per_")
                && !key.starts_with("max_") =>
            {
                limits::LAYERS
            }
            word if LAST_WORDS_OF_SIZES.contains(&word) => limits::CONFIG_SIZE,
            _ => return Ok(()),
        };
        let is_within = value.as_f64().is_none_or(|size| size <= limit as f64);
        section.check(is_within, key, format_args!("it must be from 1 to {limit}. Mend that value"))
    })
}

//! Tokens that a checkpoint declares beside `tokenizer.json`, which transformers adds as it loads.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use crate::checkpoint::{Checkpoint, Section};
use crate::error::{Error, Result};

const LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Declared {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
}

impl From<Declared> for AddedToken {
    fn from(token: Declared) -> Self {
        let Declared { content, single_word, lstrip, rstrip, normalized, special } = token;
        Self { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

/// A special token is written as its text, or as an object that holds it.
pub fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// `bos_token`, `image_token` and their like, and then the lists.
fn special_tokens(settings: &Section) -> Vec<&str> {
    let named = settings.values().iter().filter(|(key, _)| key.ends_with("_token")).map(|(_, token)| token);
    let listed = LISTS.iter().filter_map(|key| settings.values().get(*key)).flat_map(|list| {
        let by_name = list.as_object().into_iter().flat_map(|tokens| tokens.values());
        list.as_array().into_iter().flatten().chain(by_name)
    });
    named.chain(listed).filter_map(text_of).collect()
}

/// In the order of their ids, since each new one takes the next free id.
fn declared(checkpoint: &Checkpoint) -> Result<Vec<AddedToken>> {
    let config = checkpoint.settings("tokenizer_config.json")?;
    let older_map = checkpoint.settings("special_tokens_map.json")?;
    let special = [special_tokens(&config), special_tokens(&older_map)].concat();
    let numbered: BTreeMap<u32, Declared> =
        match config.get::<BTreeMap<String, Declared>>("added_tokens_decoder")? {
            Some(tokens) => {
                let not_an_id = |_| config.invalid("added_tokens_decoder", "each key must be a token's id");
                let by_id = tokens.into_iter().map(|(id, token)| Ok((id.parse().map_err(not_an_id)?, token)));
                by_id.collect::<Result<_>>()?
            }
            None => {
                let older = checkpoint.settings("added_tokens.json")?;
                let by_id = older.values().keys().map(|content| {
                    let special = special.contains(&content.as_str());
                    Ok((
                        older.require(content)?,
                        Declared { content: content.clone(), special, ..Declared::default() },
                    ))
                });
                by_id.collect::<Result<_>>()?
            }
        };
    let unnumbered = special.into_iter().map(|content| AddedToken::from(content, true));
    Ok(numbered.into_values().map(Into::into).chain(unnumbered).collect())
}

/// A token that `tokenizer.json` has already stays as it is there.
pub fn add(tokenizer: &mut Tokenizer, checkpoint: &Checkpoint) -> Result<()> {
    let mut known: HashSet<String> =
        tokenizer.get_added_tokens_decoder().into_values().map(|token| token.content).collect();
    let missing = declared(checkpoint)?.into_iter().filter(|token| known.insert(token.content.clone()));
    tokenizer.add_tokens(missing).map(drop).map_err(|cause| {
        let path = checkpoint.folder.join("tokenizer_config.json");
        Error::Input(format!("{}: {cause}. Fetch the file again.", path.display()))
    })
}

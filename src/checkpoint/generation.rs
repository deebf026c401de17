//! `generation_config.json`. transformers falls back on its defaults, without a word, if it cannot parse that.

use serde::Deserialize;

use super::Section;
use crate::error::Result;

pub const FILE: &str = "generation_config.json";

/// The settings that change which token greedy decoding takes.
#[derive(Clone, Debug)]
pub struct Generation {
    pub repetition_penalty: f64,
    pub min_new_tokens: Option<usize>,
    /// Counts the prompt too.
    pub min_length: usize,
    /// 0 bars nothing.
    pub no_repeat_ngram_size: usize,
    pub bad_words_ids: Vec<Vec<u32>>,
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a token's id, or a list of them")]
#[expect(dead_code, reason = "only its form is checked")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

impl Generation {
    /// It also checks the form of the settings that only transformers reads.
    pub fn read(settings: &Section) -> Result<Self> {
        for key in ["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"] {
            settings.get::<Ids>(key)?;
        }
        for key in ["temperature", "top_k", "top_p", "min_p", "typical_p"] {
            settings.get::<f64>(key)?;
        }
        settings.get::<bool>("do_sample")?;
        let ids = |key: &str| -> Result<Vec<u32>> {
            // A negative id is no token, and so bars none.
            Ok(settings.or(key, Vec::<i64>::new())?.into_iter().filter_map(|id| id.try_into().ok()).collect())
        };
        let penalty = "repetition_penalty";
        Ok(Self {
            repetition_penalty: if settings.has(penalty) { settings.positive(penalty)? } else { 1.0 },
            min_new_tokens: settings.get("min_new_tokens")?,
            min_length: settings.or("min_length", 0)?,
            no_repeat_ngram_size: settings.or("no_repeat_ngram_size", 0)?,
            bad_words_ids: settings.or("bad_words_ids", Vec::new())?,
            suppress_tokens: ids("suppress_tokens")?,
            begin_suppress_tokens: ids("begin_suppress_tokens")?,
        })
    }
}

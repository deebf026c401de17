//! What a checkpoint says of choosing its tokens and ending its answers.

use crate::checkpoint::{Checkpoint, Generation};
use crate::error::Result;

/// They change a greedy answer too, and are not applied.
const UNSUPPORTED: [&str; 6] = [
    "sequence_bias",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "guidance_scale",
    "watermarking_config",
];

pub struct Rules {
    pub generation: Generation,
    pub end_tokens: Vec<u32>,
}

impl Rules {
    pub fn read(checkpoint: &Checkpoint, end_tokens: Vec<u32>) -> Result<Self> {
        let settings = checkpoint.generation_settings()?;
        for key in UNSUPPORTED {
            let is_neutral = !settings.has(key) || key == "guidance_scale" && settings.or(key, 1.0)? == 1.0;
            settings.check(is_neutral, key, "parity's engine cannot apply it. Remove it to do without")?;
        }
        Ok(Self { generation: Generation::read(&settings)?, end_tokens })
    }

    /// The tokens that may not follow `so_far`, which is the prompt and the answer.
    pub fn barred(&self, so_far: &[u32], is_first: bool) -> Vec<u32> {
        let generation = &self.generation;
        let mut barred = generation.suppress_tokens.clone();
        barred.extend(generation.begin_suppress_tokens.iter().filter(|_| is_first));

        // As in transformers, an end token alone is no bad word.
        let is_end = |word: &[u32]| matches!(word, [token] if self.end_tokens.contains(token));
        let words = generation.bad_words_ids.iter().map(Vec::as_slice).filter(|word| !is_end(word));
        let size = generation.no_repeat_ngram_size;
        let ngrams = (size > 0).then(|| so_far.windows(size)).into_iter().flatten();
        let begun =
            words.chain(ngrams).filter_map(<[u32]>::split_last).filter(|(_, start)| so_far.ends_with(start));
        barred.extend(begun.map(|(last, _)| last));
        barred
    }
}

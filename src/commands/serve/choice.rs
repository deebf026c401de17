//! Chooses a token from the logits, where a request wants more than the engine's own argmax.

use crate::judge::argmax;
use crate::ports::iree::prompt::Prompter;

#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    /// Divides the positive logits of the tokens in the prompt and the answer so far, and multiplies
    /// the negative ones, as transformers does. `None` takes the checkpoint's.
    pub repetition_penalty: Option<f64>,
    /// No end token is chosen, and no stop string counts, until the answer has this many tokens.
    pub min_tokens: Option<usize>,
    pub ignore_end_tokens: bool,
    /// `None` if log-probabilities are not wanted.
    pub top_logprobs: Option<usize>,
}

pub struct Scored {
    pub text: String,
    pub logprob: f64,
}

/// By the model's own logits, before any penalty.
pub struct Likelihoods {
    pub chosen: Scored,
    pub best: Vec<Scored>,
}

pub fn choose(logits: &[f64], penalty: f64, seen: &[u32], barred: &[u32]) -> u32 {
    let mut scores = logits.to_vec();
    for &token in seen {
        if let Some(&logit) = logits.get(token as usize) {
            scores[token as usize] = if logit < 0.0 { logit * penalty } else { logit / penalty };
        }
    }
    for &token in barred {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = f64::NEG_INFINITY;
        }
    }
    argmax(&scores)
}

/// A token as it reads after another, since some tokenizers drop a text's first space.
fn spell(prompter: &Prompter, token: u32) -> String {
    let alone = prompter.decode(&[token]);
    match prompter.decode(&[token, token]).strip_prefix(&alone) {
        Some("") => prompter.token_text(token).unwrap_or_default(),
        Some(second) => second.to_owned(),
        None => alone,
    }
}

impl Likelihoods {
    pub fn new(logits: &[f64], chosen: u32, alternatives: usize, prompter: &Prompter) -> Self {
        let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
        let score =
            |token: u32| Scored { text: spell(prompter, token), logprob: logits[token as usize] - log_sum };

        let likelier = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let mut best: Vec<u32> = (0..logits.len() as u32).collect();
        if alternatives < best.len() {
            best.select_nth_unstable_by(alternatives, likelier);
            best.truncate(alternatives);
        }
        best.sort_by(likelier);
        Self { chosen: score(chosen), best: best.into_iter().map(score).collect() }
    }
}

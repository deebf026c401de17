//! The inputs that both a model and its port take.

use super::Input;
use crate::plan::ModelEdges;

/// Without `--max-tokens`, this bounds what the config gives no reason for: the longest sequence, and the
/// logits of one input, which the truth holds in f64.
const USUAL_TOKENS: usize = 4100;
const USUAL_LOGITS: usize = 1 << 26;
const MOST_SEQUENCES: usize = 65;
/// A config's window or switch is followed this far.
const FURTHEST_EDGE: usize = 8192;
/// A few tokens past an edge.
const BEYOND: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Space {
    /// A port that takes text has its template round every prompt.
    pub least_tokens: usize,
    /// In one sequence, and in all of an input's.
    pub most_tokens: usize,
    pub most_in_all: usize,
    pub most_sequences: usize,
    pub can_pad: bool,
    pub can_chunk: bool,
    pub can_decode: bool,
    /// Whether a chunk of one token and a decode step feed the model alike, as they do without an encoder.
    pub decode_extends_prompt: bool,
    /// In tokens, and in pixels, each with what it is the size of.
    pub sizes: Vec<(String, usize)>,
    pub picture_sizes: Vec<(String, usize)>,
    /// In rising order.
    pub ordinary_tokens: Vec<u32>,
    pub special_tokens: Vec<(String, u32)>,
}

impl Space {
    /// `asked` is the user's limit on a sequence, and `held` the port's own.
    pub fn of(model: &ModelEdges, asked: Option<usize>, held: Option<usize>) -> Self {
        let vocabulary = model.vocabulary as u32;
        let mut special = model.special_tokens.clone();
        special.extend(
            [("first id", 0), ("last id", vocabulary.saturating_sub(1))].map(|(name, id)| (name.into(), id)),
        );
        for bits in [7, 8, 15, 16] {
            special.extend([
                (format!("last id of {bits} bits"), (1 << bits) - 1),
                (format!("first id past {bits} bits"), 1 << bits),
            ]);
        }
        let mut seen = std::collections::HashSet::new();
        special.retain(|(_, id)| *id < vocabulary && !model.media_tokens.contains(id) && seen.insert(*id));
        let is_named = |id: &u32| {
            model.media_tokens.contains(id) || model.special_tokens.iter().any(|(_, named)| named == id)
        };

        let affordable = (USUAL_LOGITS / model.vocabulary.max(1)).min(USUAL_TOKENS);
        let reaches = model.switches.iter().filter(|(_, size)| *size <= FURTHEST_EDGE);
        let usual = reaches.map(|(_, size)| size + BEYOND).fold(affordable, usize::max);
        let most_tokens =
            [model.context, held].into_iter().flatten().fold(asked.unwrap_or(usual), usize::min);
        Self {
            least_tokens: 1,
            most_tokens,
            most_in_all: most_tokens.max(affordable),
            most_sequences: MOST_SEQUENCES,
            can_pad: model.can_pad,
            can_chunk: model.can_chunk && model.can_decode,
            can_decode: model.can_decode,
            decode_extends_prompt: model.token_prefix.is_empty(),
            sizes: [&model.switches[..], &model.sizes].concat(),
            picture_sizes: model.picture_sizes.clone(),
            ordinary_tokens: (0..vocabulary).filter(|id| !is_named(id)).collect(),
            special_tokens: special,
        }
    }

    /// Whether it has a kind of input at all, however large.
    pub(super) fn has_kind_of(&self, input: &Input) -> bool {
        (self.can_chunk || input.chunks.len() == 1)
            && (self.can_decode || input.decode == 0)
            && (self.can_pad || input.padding.iter().all(|&padding| padding == 0))
            && (self.most_sequences > 1 || input.padding.len() == 1)
            && (!self.picture_sizes.is_empty() || input.pictures.is_empty())
            && input.padding.iter().all(|padding| input.width() - padding >= self.least_tokens)
    }

    pub(super) fn holds(&self, input: &Input) -> bool {
        let (length, sequences) = (input.width() + input.decode, input.padding.len());
        self.has_kind_of(input)
            && length <= self.most_tokens
            && length * sequences <= self.most_in_all
            && sequences <= self.most_sequences
            && input.pins.iter().all(|pin| self.has_token(pin.id))
            && input.earlier.iter().all(|earlier| self.holds(earlier))
    }

    pub(super) fn has_token(&self, id: u32) -> bool {
        self.ordinary_tokens.binary_search(&id).is_ok() || self.name_of(id).is_some()
    }

    pub(super) fn name_of(&self, id: u32) -> Option<&str> {
        self.special_tokens.iter().find(|(_, special)| *special == id).map(|(name, _)| name.as_str())
    }

    /// The edge of the smallest picture that is worth telling from the next.
    pub(super) fn least_pixels(&self) -> usize {
        self.picture_sizes.first().map_or(1, |(_, patch)| *patch)
    }
}

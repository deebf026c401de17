//! Keeps what cannot fit the context away from the tokenizer and the vision tower.

use crate::error::{Result, refuse};
use crate::plan::request::Request;
use crate::ports::iree::media::Size;
use crate::ports::iree::{Model, Prepared};

/// Left for the chat template, a short question and an answer, when saying which pictures fit.
const TEXT_ALLOWANCE: usize = 64;
/// A tokenizer takes about 200 bytes for each byte of text, so a long text is first counted in pieces.
const PIECE_BYTES: usize = 16 << 10;

pub struct ContextGuard {
    pub context: usize,
    max_image_tokens: Option<usize>,
}

impl ContextGuard {
    pub fn new(model: &Model, context: usize, max_image_tokens: Option<usize>) -> Result<Self> {
        match max_image_tokens {
            Some(_) if model.spec.vision.is_none() => {
                refuse!("{} is a text-only family. Leave out --max-image-tokens.", model.family.name)
            }
            Some(tokens) if tokens >= context => refuse!(
                "a picture of {tokens} tokens leaves no room in a context of {context}. Raise --context."
            ),
            _ => Ok(Self { context, max_image_tokens }),
        }
    }

    /// What the operator should know, if the context is below the family's image floor.
    pub fn advice(&self, model: &Model) -> Option<String> {
        let vision = model.spec.vision.as_ref()?;
        let floor = vision.expanded_tokens(&vision.images.sizing.largest());
        if self.context >= floor {
            return None;
        }
        let room = self.max_image_tokens.unwrap_or(self.context.saturating_sub(TEXT_ALLOWANCE));
        let fits = |height, width| {
            vision
                .images
                .layout(Size { height, width })
                .is_ok_and(|layout| vision.expanded_tokens(&layout) <= room)
        };
        let fitting = match (
            (1..=4096).take_while(|&edge| fits(edge, edge)).last(),
            (2..=16).find(|ratio| fits(256, 256 * ratio)),
        ) {
            (Some(edge), _) => format!("Pictures up to about {edge}x{edge} pixels fit"),
            (None, Some(ratio)) => {
                format!("Only pictures that are at least {ratio} times as long as they are wide fit")
            }
            (None, None) => "No picture fits".to_owned(),
        };
        let request = match self.max_image_tokens {
            Some(tokens) => format!("Those over --max-image-tokens {tokens} are refused."),
            None => {
                "Others are refused. Give --max-image-tokens N, the largest expansion that you mean to serve."
                    .to_owned()
            }
        };
        Some(format!(
            "--context {} is below this model's image floor of {floor} tokens. {fitting}. {request}",
            self.context
        ))
    }

    /// Cutting a text adds a few tokens, so this refuses only one that is far too long.
    pub fn refuse_long_text(&self, model: &Model, request: &Request) -> Result<()> {
        let prompt = model.prompter.render(request, model.spec.vision.is_some())?;
        let (mut rest, mut tokens) = (prompt.as_str(), 0);
        while rest.len() > PIECE_BYTES {
            let (piece, later) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            tokens += model.prompter.encode(piece, false)?.len();
            if tokens > 2 * self.context {
                refuse!(
                    "the prompt has over {tokens} tokens, and leaves no room in the context of {}. Send less text.",
                    self.context
                );
            }
            rest = later;
        }
        Ok(())
    }

    /// Sets the answer's length: what was asked for, within the room that is left.
    pub fn admit(&self, model: &Model, prepared: &mut Prepared, asked: Option<usize>) -> Result<()> {
        let sizes =
            model.spec.vision.iter().flat_map(|vision| {
                prepared.media.iter().map(|medium| vision.expanded_tokens(&medium.layout))
            });
        if let Some((tokens, limit)) =
            sizes.max().zip(self.max_image_tokens).filter(|(tokens, limit)| tokens > limit)
        {
            refuse!(
                "a picture expands to {tokens} tokens, and this server takes {limit}. Send a smaller picture."
            );
        }
        let room = self.context.saturating_sub(prepared.ids.len());
        if room == 0 {
            refuse!(
                "the prompt has {} tokens, {} of them for pictures, and leaves no room in the context of {}. Send \
                 smaller pictures or less text.",
                prepared.ids.len(),
                prepared.is_feature.iter().filter(|&&flag| flag).count(),
                self.context
            );
        }
        prepared.max_new_tokens = asked.map_or(room, |asked| asked.min(room));
        Ok(())
    }
}

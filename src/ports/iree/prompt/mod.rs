//! The checkpoint's tokenizer and chat template.

mod added_tokens;

use std::collections::BTreeMap;
use std::str::FromStr;

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::text;
use crate::limits;
use crate::plan::request::Request;

const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

pub struct Prompter {
    tokenizer: Tokenizer,
    template: Option<String>,
    special_tokens: BTreeMap<&'static str, String>,
    /// The tokens that end an answer.
    pub end_tokens: Vec<u32>,
}

/// `{% generation %}` is transformers' own tag, for training masks. Like `with`, it only opens a scope.
fn without_generation_tags(template: &str) -> String {
    let plain = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    template.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}

fn check_length(request: &Request) -> Result<()> {
    let length = request.text().len();
    if length > limits::PROMPT_BYTES {
        refuse!("the prompt has {length} bytes; the limit is {}. Shorten it.", limits::PROMPT_BYTES);
    }
    Ok(())
}

impl Prompter {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let path = checkpoint.folder.join("tokenizer.json");
        if !path.exists() {
            refuse!("{} is missing. Save the model's tokenizer there with save_pretrained.", path.display());
        }
        let invalid = |cause| Error::Input(format!("{}: {cause}. Fetch the file again.", path.display()));
        let mut tokenizer = Tokenizer::from_str(&text::read(&path)?).map_err(invalid)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        added_tokens::add(&mut tokenizer, checkpoint)?;

        let mut special_tokens = BTreeMap::new();
        for settings in
            [checkpoint.settings("special_tokens_map.json")?, checkpoint.settings("tokenizer_config.json")?]
        {
            for key in SPECIAL_TOKENS {
                let token: Value = settings.or(key, Value::Null)?;
                special_tokens.extend(added_tokens::text_of(&token).map(|token| (key, token.to_owned())));
            }
        }

        let sources = [
            checkpoint.settings("generation_config.json")?,
            checkpoint.config.clone(),
            checkpoint.text_config()?,
        ];
        let end_tokens = match sources.iter().find(|source| source.has("eos_token_id")) {
            Some(source) => source
                .require::<u32>("eos_token_id")
                .map(|id| vec![id])
                .or_else(|_| source.require("eos_token_id"))?,
            None => special_tokens
                .get("eos_token")
                .and_then(|token| tokenizer.token_to_id(token))
                .into_iter()
                .collect(),
        };
        Ok(Self { tokenizer, template: checkpoint.chat_template()?, special_tokens, end_tokens })
    }

    /// The prompt before its placeholders are expanded. A base model, with no template, gets the bare text.
    pub fn render(&self, request: &Request, multimodal: bool) -> Result<String> {
        check_length(request)?;
        let Some(template) = &self.template else {
            if multimodal {
                refuse!(
                    "the checkpoint has no chat template. Save one as chat_template.jinja in its folder."
                );
            }
            return Ok(request.text());
        };
        self.fill(template, json!({"messages": request.conversation(multimodal)}))
    }

    /// By a family's own template for video.
    pub fn render_video(&self, request: &Request, template: &str, placeholder: &str) -> Result<String> {
        check_length(request)?;
        self.fill(template, json!({"messages": request.conversation(true), "placeholder": placeholder}))
    }

    fn fill(&self, template: &str, mut context: Value) -> Result<String> {
        let mut jinja = Environment::new();
        let syntax = minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.unwrap_or_default());
        jinja.set_fuel(Some(limits::TEMPLATE_STEPS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(&format, &jiff::Zoned::now()).unwrap_or(format)
        });

        self.special_tokens.iter().for_each(|(name, token)| context[name] = token.as_str().into());
        context["add_generation_prompt"] = true.into();
        context["tools"] = Value::Null;
        context["documents"] = Value::Null;
        jinja.render_str(&without_generation_tags(template), minijinja::value::Serde(context)).map_err(
            |cause| {
                Error::Input(format!("the chat template failed: {cause}. Mend the template or the messages."))
            },
        )
    }

    /// A processor adds the tokenizer's own special tokens unless the template already opens with
    /// one; a bare tokenizer leaves them to the template.
    pub fn encode(&self, prompt: &str, multimodal: bool) -> Result<Vec<u32>> {
        let opened = self.special_tokens.get("bos_token").is_some_and(|token| prompt.starts_with(token));
        let add_special_tokens = if multimodal { !opened } else { self.template.is_none() };
        let encoding = self.tokenizer.encode_fast(prompt, add_special_tokens);
        Ok(encoding
            .map_err(|cause| Error::Input(format!("the prompt cannot be tokenized: {cause}.")))?
            .get_ids()
            .to_vec())
    }

    pub fn token_text(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    /// An answer as users read it, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens, true).unwrap_or_default()
    }
}

//! What a model is asked: the same description goes to the port and to the oracle.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::{Result, refuse};
use crate::files::{digest, folders, text};
use crate::limits;

/// The bytes of a picture's file, or a sound's. Each side decodes them for itself.
#[derive(Clone, Debug)]
pub struct Picture {
    pub name: String,
    pub bytes: Arc<[u8]>,
}

impl Picture {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self {
            name: path.display().to_string(),
            bytes: text::read_bytes(path, limits::PICTURE_BYTES)?.into(),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Video {
    /// One file for each frame, or a single animated picture. Every frame is used.
    pub files: Vec<Picture>,
    pub fps: f64,
}

impl Video {
    pub fn read(path: &Path, fps: f64) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { files: vec![Picture::read(path)?], fps });
        }
        let names = folders::entry_names(path)?;
        if !(1..=limits::VIDEO_FRAMES).contains(&names.len()) {
            refuse!(
                "{} has {} frames; a video needs 1 to {}.",
                path.display(),
                names.len(),
                limits::VIDEO_FRAMES
            );
        }
        Ok(Self {
            files: names.iter().map(|name| Picture::read(&path.join(name))).collect::<Result<_>>()?,
            fps,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Image,
    Video,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub messages: Vec<Message>,
    pub pictures: Vec<Picture>,
    pub video: Option<Video>,
    /// Only the oracle reads it.
    pub audio: Option<Picture>,
    pub max_new_tokens: usize,
    /// Overrides the patch cap of a processor that has one.
    pub patch_cap: Option<usize>,
}

impl Request {
    /// One user turn, media first.
    pub fn user_turn(
        pictures: Vec<Picture>,
        video: Option<Video>,
        prompt: &str,
        max_new_tokens: usize,
    ) -> Self {
        let media = pictures.iter().map(|_| Part::Image).chain(video.iter().map(|_| Part::Video));
        let parts = media.chain([Part::Text(prompt.to_owned())]).collect();
        Self {
            messages: vec![Message { role: "user".into(), parts }],
            pictures,
            video,
            audio: None,
            max_new_tokens,
            patch_cap: None,
        }
    }

    /// All that the user wrote.
    pub fn text(&self) -> String {
        self.messages.iter().map(Message::text).collect::<Vec<_>>().join("\n")
    }

    /// The messages as chat templates take them: lists of parts, or plain text for a text-only model.
    pub fn conversation(&self, multimodal: bool) -> Value {
        let part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image => json!({"type": "image"}),
            Part::Video => json!({"type": "video"}),
        };
        let content = |message: &Message| {
            if multimodal { message.parts.iter().map(part).collect() } else { json!(message.text()) }
        };
        self.messages
            .iter()
            .map(|message| json!({"role": message.role, "content": content(message)}))
            .collect()
    }

    pub fn files(&self) -> impl Iterator<Item = &Picture> {
        self.pictures.iter().chain(self.video.iter().flat_map(|video| &video.files))
    }

    /// Covers the text and the media, and not how many tokens are asked for.
    pub fn digest(&self) -> String {
        let files: Vec<String> =
            self.files().chain(&self.audio).map(|file| digest::of(&file.bytes)).collect();
        digest::of(
            json!([
                self.conversation(true),
                files,
                self.video.as_ref().map(|video| video.fps),
                self.patch_cap
            ])
            .to_string(),
        )
    }
}

impl Message {
    fn text(&self) -> String {
        self.parts
            .iter()
            .filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None })
            .collect()
    }
}

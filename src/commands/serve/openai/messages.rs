//! A request's messages, counted as they are read.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::options::malformed;
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::plan::request::{Message, Part, Picture, Request};

const CONTENT_FORMS: &str =
    "a message's content must be a string, or a list of `text` and `image_url` parts.";

#[derive(Deserialize)]
struct WireMessage<'b> {
    role: String,
    #[serde(borrow)]
    content: Option<&'b RawValue>,
    #[serde(borrow)]
    tool_calls: Option<&'b RawValue>,
    #[serde(borrow)]
    function_call: Option<&'b RawValue>,
}

#[derive(Deserialize)]
struct WirePart<'b> {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    #[serde(borrow)]
    image_url: Option<&'b RawValue>,
}

#[derive(Deserialize)]
struct Url<'b>(#[serde(borrow)] Cow<'b, str>);

#[derive(Deserialize)]
struct ImageUrl<'b> {
    #[serde(borrow)]
    url: Url<'b>,
}

/// Reads a list's members, unparsed, or gives `None` if there are more than this many.
struct AtMost(usize);

impl<'b> Visitor<'b> for AtMost {
    type Value = Option<Vec<&'b RawValue>>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'b>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(member) = list.next_element()? {
            if kept.len() <= self.0 {
                kept.push(member);
            }
        }
        Ok((kept.len() <= self.0).then_some(kept))
    }
}

fn parse<'b, T: Deserialize<'b>>(raw: &'b RawValue) -> serde_json::Result<T> {
    serde_json::from_str(raw.get())
}

fn too_many(what: &str, limit: usize) -> Error {
    Error::Input(format!("the request has over {limit} {what}. Send fewer."))
}

pub fn read(list: &RawValue) -> Result<Request> {
    let list = list.deserialize_seq(AtMost(limits::REQUEST_MESSAGES)).map_err(malformed)?;
    let mut request = Request {
        audio: None,
        messages: Vec::new(),
        pictures: Vec::new(),
        video: None,
        max_new_tokens: 1,
        patch_cap: None,
    };
    let mut parts_left = limits::REQUEST_PARTS;
    for raw in list.ok_or_else(|| too_many("messages", limits::REQUEST_MESSAGES))? {
        let WireMessage { role, content, tool_calls, function_call } = parse(raw).map_err(malformed)?;
        for (key, calls) in [("tool_calls", tool_calls), ("function_call", function_call)] {
            if calls.is_some_and(|calls| !matches!(calls.deserialize_seq(AtMost(0)), Ok(Some(_)))) {
                refuse!(
                    "a message has `{key}`, and this server has no tools. Leave it out, or write the call as text."
                );
            }
        }
        let role = match role.as_str() {
            "developer" => "system".to_owned(),
            "system" | "user" | "assistant" => role,
            _ => refuse!("a message's role must be system, developer, user or assistant."),
        };
        let parts = match content {
            None if role == "assistant" => vec![Part::Text(String::new())],
            None => refuse!("{CONTENT_FORMS} Only an assistant's may be null."),
            Some(list) if list.get().starts_with('[') => {
                let list = list.deserialize_seq(AtMost(parts_left)).map_err(malformed)?;
                let list = list.ok_or_else(|| too_many("parts in its messages", limits::REQUEST_PARTS))?;
                parts_left -= list.len();
                list.into_iter().map(|raw| part(raw, &mut request.pictures)).collect::<Result<_>>()?
            }
            Some(text) => vec![Part::Text(parse(text).map_err(|_| Error::Input(CONTENT_FORMS.into()))?)],
        };
        request.messages.push(Message { role, parts });
    }
    Ok(request)
}

fn part(raw: &RawValue, pictures: &mut Vec<Picture>) -> Result<Part> {
    match parse::<WirePart<'_>>(raw) {
        Ok(WirePart { kind, text: Some(text), .. }) if kind == "text" => Ok(Part::Text(text)),
        Ok(WirePart { kind, image_url: Some(url), .. }) if kind == "image_url" => {
            pictures.push(picture(url, pictures.len())?);
            Ok(Part::Image)
        }
        _ => refuse!("{CONTENT_FORMS}"),
    }
}

/// Only the bytes in the request itself: no URL is fetched, and no path is opened.
fn picture(raw: &RawValue, number: usize) -> Result<Picture> {
    let url = parse::<ImageUrl<'_>>(raw).map(|image| image.url).or_else(|_| parse::<Url<'_>>(raw));
    let url = url.map(|url| url.0).unwrap_or_default();
    let Some((_, encoded)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
        refuse!(
            "image {number} is not a `data:` URL. This server fetches no URL and opens no path: send the picture as base64."
        );
    };
    let bytes = STANDARD_PAD_INDIFFERENT
        .decode(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect::<Vec<_>>());
    let bytes = bytes.map_err(|cause| {
        Error::Input(format!("image {number} is not valid base64 ({cause}). Encode it again."))
    })?;
    Ok(Picture { name: format!("image {number}"), bytes: bytes.into() })
}

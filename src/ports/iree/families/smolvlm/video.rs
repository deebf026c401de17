//! SmolVLM2's video: each frame is an unsplit picture, after a line that gives its time.

use std::sync::Arc;

use serde_json::json;

use super::{BOUNDARY, LONGEST_EDGE, Splitting};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::ports::iree::media::{Filter, Packing, Processor};
use crate::ports::iree::spec::{Captions, VideoInput};

/// The published templates drop a video, so the processor formats every conversation that has one
/// in this way, whatever the checkpoint's template says.
const TEMPLATE: &str = r"
{{- '<|im_start|>' -}}
{%- for message in messages -%}
  {{- message.role | capitalize ~ (':' if message.content and message.content[0].type == 'image' else ': ') -}}
  {%- for part in message.content -%}
    {{- part.text if part.type == 'text' else placeholder -}}
  {%- endfor -%}
  {{- '<end_of_utterance>\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt -}}";

pub fn read(checkpoint: &Checkpoint, tile: usize, token: u32) -> Result<VideoInput> {
    let settings = checkpoint.video_processor()?;
    let sampled = settings.section("video_sampling")?.get::<serde_json::Value>("video_size")?;
    let size = sampled.unwrap_or(json!({"longest_edge": 1456}));
    let settings = settings.with_defaults(json!({"size": size, "max_image_size": {"longest_edge": 364}}));
    super::check_tile(&settings, tile)?;
    let longest_edge = settings.section("size")?.size("longest_edge")?.min(LONGEST_EDGE);
    let sizing = Splitting { longest_edge, tile, split: false };
    Ok(VideoInput {
        processor: Processor::read(
            &settings,
            Filter::Lanczos,
            ([0.5; 3], [0.5; 3]),
            sizing,
            Packing::Planes,
        )?,
        token,
        frames_per_patch: 1,
        positions_per_second: None,
        captions: Some(Arc::new(FrameTimes)),
    })
}

#[derive(Debug)]
struct FrameTimes;

impl Captions for FrameTimes {
    fn template(&self) -> Option<&'static str> {
        Some(TEMPLATE)
    }

    fn write(&self, prompt: &str, placeholder: &str, frames: usize, fps: f64) -> String {
        let second = |frame: usize| (frame as f64 / fps) as u64;
        let (count, duration) = (in_words(frames), clock(second(frames.saturating_sub(1))));
        let mut text = format!(
            "You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        );
        for at in (0..frames).map(second) {
            text += &format!(
                "\nFrame from {:02}:{:02}:{BOUNDARY}<global-img>{placeholder}{BOUNDARY}",
                at / 60,
                at % 60
            );
        }
        prompt.replace(placeholder, &(text + "\n\n"))
    }
}

/// As Python prints a `timedelta`.
fn clock(seconds: u64) -> String {
    let time = format!("{}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => time,
        1 => format!("1 day, {time}"),
        days => format!("{days} days, {time}"),
    }
}

/// For numbers below a thousand, which the limit on frames keeps them.
fn in_words(number: usize) -> String {
    const SMALL: [&str; 20] = [
        "zero",
        "one",
        "two",
        "three",
        "four",
        "five",
        "six",
        "seven",
        "eight",
        "nine",
        "ten",
        "eleven",
        "twelve",
        "thirteen",
        "fourteen",
        "fifteen",
        "sixteen",
        "seventeen",
        "eighteen",
        "nineteen",
    ];
    const TENS: [&str; 8] = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
    match number {
        0..20 => SMALL[number].to_owned(),
        20..100 if number.is_multiple_of(10) => TENS[number / 10 - 2].to_owned(),
        20..100 => format!("{}-{}", TENS[number / 10 - 2], SMALL[number % 10]),
        _ if number.is_multiple_of(100) => format!("{} hundred", in_words(number / 100)),
        _ => format!("{} hundred and {}", in_words(number / 100), in_words(number % 100)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_times_are_spelled_as_the_processor_spells_them() {
        let words = ["thirteen", "forty", "sixty-four", "three hundred", "seven hundred and sixty-eight"];
        assert_eq!([13, 40, 64, 300, 768].map(in_words), words);
        assert_eq!([61, 36_000, 90_000].map(clock), ["0:01:01", "10:00:00", "1 day, 1:00:00"]);
    }
}

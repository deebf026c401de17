//! Qwen3-VL's video: one budget of pixels for all the frames, and the time written before each patch of them.

use std::sync::Arc;

use serde_json::json;

use crate::checkpoint::{Checkpoint, Section};
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::iree::families::qwen::{self, SmartResize};
use crate::ports::iree::media::{Filter, Layout, Processor, Size, Sizing, Ties};
use crate::ports::iree::spec::{Captions, VideoInput};

const START: &str = "<|vision_start|>";
const END: &str = "<|vision_end|>";

pub fn read(checkpoint: &Checkpoint, tower: &Section) -> Result<VideoInput> {
    let size = json!({"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32});
    let settings = checkpoint.video_processor()?.with_defaults(json!({"size": size}));
    let packing = qwen::packing(&settings, 16, tower)?;
    let frames_per_patch = tower.size("temporal_patch_size")?;
    let area = |key| settings.section("size")?.size_up_to(key, limits::PICTURE_PIXELS * limits::VIDEO_FRAMES);
    let whole = SmartResize {
        factor: tower.size("patch_size")? * tower.size("spatial_merge_size")?,
        min_pixels: area("shortest_edge")?,
        max_pixels: area("longest_edge")?,
    };
    let is_capped = settings.or("cap_pixels_per_frame", false)?;
    let frame_tokens = is_capped.then_some(settings.or("max_video_tokens", 768_u32)? as usize);
    let sizing = SharedBudget { whole, frame_tokens, frames_per_patch, frames: frames_per_patch };
    Ok(VideoInput {
        processor: Processor::read(&settings, Filter::Bicubic, ([0.5; 3], [0.5; 3]), sizing, packing)?,
        token: checkpoint.config.or("video_token_id", 151656)?,
        frames_per_patch,
        positions_per_second: None,
        captions: Some(Arc::new(Timestamps { frames_per_patch })),
    })
}

#[derive(Clone, Copy, Debug)]
struct SharedBudget {
    /// Its bounds are on the area of all the frames together.
    whole: SmartResize,
    /// A cap on one frame, where the processor has one.
    frame_tokens: Option<usize>,
    frames_per_patch: usize,
    frames: usize,
}

impl SharedBudget {
    fn bounds(&self) -> SmartResize {
        let SmartResize { factor, min_pixels, max_pixels } = self.whole;
        let Some(tokens) = self.frame_tokens else { return self.whole };
        let share = (tokens * factor * factor).min(max_pixels / self.frames);
        SmartResize { max_pixels: share.max((min_pixels as f64 * 1.05) as usize) * self.frames, ..self.whole }
    }
}

impl Sizing for SharedBudget {
    fn layout(&self, frame: Size, ties: Ties) -> Result<Layout> {
        if self.frames < self.frames_per_patch {
            refuse!(
                "Qwen3-VL's processor needs a video of at least {} frames. Give it as --image.",
                self.frames_per_patch
            );
        }
        let scale = (self.whole.factor as f64 / frame.height.min(frame.width) as f64).max(1.0);
        let [height, width] = [frame.height, frame.width].map(|edge| (edge as f64 * scale) as usize);
        self.bounds().layout_of_frames(
            Size { height, width },
            self.frames.next_multiple_of(self.frames_per_patch),
            ties,
        )
    }

    fn for_frames(&self, frames: usize) -> Option<Arc<dyn Sizing>> {
        Some(Arc::new(Self { frames, ..*self }))
    }

    fn largest(&self) -> Layout {
        let SmartResize { factor, min_pixels, max_pixels } = self.bounds();
        SmartResize { factor, min_pixels: min_pixels / self.frames, max_pixels: max_pixels / self.frames }
            .largest()
    }
}

#[derive(Debug)]
struct Timestamps {
    frames_per_patch: usize,
}

impl Captions for Timestamps {
    fn write(&self, prompt: &str, placeholder: &str, frames: usize, fps: f64) -> String {
        let marked = format!("{START}{placeholder}{END}");
        let captioned = |first: usize| {
            let last = (first + self.frames_per_patch).min(frames) - 1;
            format!("<{:.1} seconds>{marked}", (first as f64 / fps + last as f64 / fps) / 2.0)
        };
        let patches: String = (0..frames).step_by(self.frames_per_patch).map(captioned).collect();
        // Each patch has markers of its own, in place of the template's one pair.
        prompt.replace(&marked, placeholder).replace(placeholder, &patches)
    }
}

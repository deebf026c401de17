//! Plans a request from its text and its pictures' headers. No pixel is decoded here, so a request
//! that cannot fit is refused before it costs anything.

use super::decoder::CacheShape;
use super::media::decode::{self, Header};
use super::media::{Layout, Processor};
use super::stages::Stage;
use super::vision::plan::{Grid, Plan};
use super::{Model, Spec, Vision, buckets};
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::plan::request::{Picture, Request, Video};
use crate::tensor::Tensor;

/// One picture, or one video.
pub struct Medium {
    files: Vec<(Picture, Header)>,
    is_video: bool,
    frames: usize,
    pub layout: Layout,
    pub grid: Grid,
}

pub struct Prepared {
    pub media: Vec<Medium>,
    pub plan: Option<Plan>,
    pub ids: Vec<u32>,
    pub is_feature: Vec<bool>,
    /// `[axes, tokens]`.
    pub positions: Tensor,
    pub max_new_tokens: usize,
    pub notes: Vec<String>,
}

impl Medium {
    fn picture(vision: &Vision, picture: &Picture, patch_cap: Option<usize>) -> Result<Self> {
        let mut processor = vision.images.clone();
        processor.sizing = patch_cap.and_then(|cap| processor.sizing.capped(cap)).unwrap_or(processor.sizing);
        let header = decode::header(picture, vision.images.apply_exif)?;
        let layout = processor.layout(header.size).map_err(|error| error.about(&picture.name))?;
        Ok(Self {
            files: vec![(picture.clone(), header)],
            is_video: false,
            frames: 1,
            grid: vision.grid(&layout),
            layout,
        })
    }

    fn video(vision: &Vision, processor: &Processor, frames_per_patch: usize, video: &Video) -> Result<Self> {
        let read = |file: &Picture| Ok((file.clone(), decode::header(file, processor.apply_exif)?));
        let files = video.files.iter().map(read).collect::<Result<Vec<_>>>()?;
        let (first, header) = &files[0];
        if let Some((other, _)) = files.iter().find(|(_, other)| other.size != header.size) {
            refuse!(
                "{} and {} differ in size. Give every frame of a video one size.",
                first.name,
                other.name
            );
        }
        let frames: usize =
            files.iter().map(|(file, header)| header.frame_count(file, limits::VIDEO_FRAMES + 1)).sum();
        if frames > limits::VIDEO_FRAMES {
            refuse!(
                "{}: the video has over {} frames. Keep fewer, and lower --fps to match.",
                first.name,
                limits::VIDEO_FRAMES
            );
        }
        let mut processor = processor.clone();
        processor.sizing = processor.sizing.for_frames(frames).unwrap_or(processor.sizing);
        let layout = processor.layout(header.size).map_err(|error| error.about(&first.name))?;
        let grid = Grid { frames: frames.div_ceil(frames_per_patch), ..vision.grid(&layout) };
        Ok(Self { files, is_video: true, frames, layout, grid })
    }

    pub fn processor<'v>(&self, vision: &'v Vision) -> &'v Processor {
        vision.video.as_ref().filter(|_| self.is_video).map_or(&vision.images, |video| &video.processor)
    }

    /// `[views or frames, height, width, 3]`.
    pub fn resized(&self, vision: &Vision) -> Result<Tensor> {
        let view = |pixels: Result<Tensor>| self.processor(vision).views(&pixels?, &self.layout);
        let views: Result<Vec<Tensor>> = match self.is_video {
            true => self.files.iter().flat_map(|(file, header)| header.frames(file)).map(view).collect(),
            false => self
                .files
                .iter()
                .map(|(file, header)| view(header.pixels(file, vision.images.on_white)))
                .collect(),
        };
        Ok(Tensor::concat(&views?))
    }
}

impl Prepared {
    /// The static shapes that its programs have.
    pub fn buckets(&self, cache: CacheShape) -> Vec<String> {
        let patches = self.plan.as_ref().map(|plan| format!("patches={}", plan.bucket_rows()));
        [cache.bucket(), format!("tokens={}", buckets::rows(self.ids.len()))]
            .into_iter()
            .chain(patches)
            .collect()
    }

    /// The compiled stages that it goes through, in order.
    pub(super) fn stages(&self, spec: &Spec, cache: CacheShape) -> Vec<Stage> {
        Stage::all(spec, self.plan.as_ref(), buckets::rows(self.ids.len()), cache)
    }

    /// The context that the prompt and the whole answer need.
    pub fn context_needed(&self) -> usize {
        self.ids.len().saturating_add(self.max_new_tokens)
    }
}

impl Model {
    pub fn prepare(&self, request: &Request) -> Result<Prepared> {
        let media = self.media(request)?;
        let vision = self.spec.vision.as_ref();
        let video = request.video.as_ref().and(vision).and_then(|vision| vision.video.as_ref());
        let mut prompt = match video.and_then(|input| Some((input, input.captions.as_ref()?.template()?))) {
            Some((input, template)) => {
                self.prompter.render_video(request, template, &self.placeholder(input.token)?)?
            }
            None => self.prompter.render(request, vision.is_some())?,
        };
        let (mut plan, mut token_grids, mut feature_token, mut frame_interval) =
            (None, Vec::new(), None, 1.0);
        if let Some(vision) = vision {
            let mut token = vision.image_token;
            if let (Some(input), Some(video)) = (&vision.video, &request.video) {
                token = input.token;
                let seconds = (input.frames_per_patch as f64 / video.fps) as f32;
                frame_interval = input.positions_per_second.map_or(1.0, |rate| rate * seconds);
            } else if !media.is_empty() && !prompt.contains(&self.placeholder(token)?) {
                token = vision.fallback_token.unwrap_or(token);
            }
            let grids: Vec<Grid> = media.iter().map(|medium| medium.grid).collect();
            plan = (!grids.is_empty()).then(|| Plan::new(&vision.tower, &grids)).transpose()?;
            let placeholder = self.placeholder(token)?;
            check_placeholders(&prompt, &placeholder, media.len())?;
            let captions = vision.video.as_ref().and_then(|input| input.captions.as_ref());
            if let Some((captions, video)) = captions.zip(request.video.as_ref()) {
                // Each patch in time is placed as a picture would be.
                let run = vision.token_grids(Grid { frames: 1, ..grids[0] })[0];
                token_grids = vec![run; grids[0].frames];
                prompt = captions.write(&prompt, &placeholder, media[0].frames, video.fps);
                prompt = prompt.replace(&placeholder, &placeholder.repeat(run.count()));
            } else {
                token_grids = grids.iter().flat_map(|&grid| vision.token_grids(grid)).collect();
                prompt = expand(&prompt, &placeholder, vision, &media);
            }
            feature_token = Some(token);
        }

        let ids = self.prompter.encode(&prompt, vision.is_some())?;
        if !(1..limits::CONTEXT_TOKENS).contains(&ids.len()) {
            refuse!(
                "the prompt has {} tokens; it needs 1 to {}. Change its text or its pictures.",
                ids.len(),
                limits::CONTEXT_TOKENS - 1
            );
        }
        let decoder = &self.spec.decoder;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= decoder.vocabulary) {
            refuse!(
                "the tokenizer gave id {id}, outside the model's vocabulary of {}. Use this model's own tokenizer.",
                decoder.vocabulary
            );
        }
        let is_feature: Vec<bool> = ids.iter().map(|&id| Some(id) == feature_token).collect();
        let positions = self.spec.routing.positions(
            &is_feature,
            &token_grids,
            frame_interval,
            decoder.rope.sections.len(),
        );
        let stills = media.iter().filter(|medium| !medium.is_video).flat_map(|medium| &medium.files);
        let animated = stills.filter(|(file, header)| header.frame_count(file, 2) > 1);
        let notes =
            animated.map(|(file, _)| format!("{} is animated; its first frame is used", file.name)).collect();
        Ok(Prepared {
            media,
            plan,
            ids,
            is_feature,
            positions,
            max_new_tokens: request.max_new_tokens,
            notes,
        })
    }

    fn placeholder(&self, token: u32) -> Result<String> {
        let missing = || {
            Error::Input(format!(
                "tokenizer.json has no token {token}, which config.json gives as a placeholder. Use this model's own tokenizer."
            ))
        };
        self.prompter.token_text(token).ok_or_else(missing)
    }

    fn media(&self, request: &Request) -> Result<Vec<Medium>> {
        let (family, count) = (self.family.name, request.pictures.len());
        if count > limits::PICTURES_PER_REQUEST {
            refuse!(
                "the request has {count} pictures; the limit is {}. Send fewer.",
                limits::PICTURES_PER_REQUEST
            );
        }
        match (&self.spec.vision, &request.video) {
            (None, None) if count == 0 => Ok(Vec::new()),
            (None, _) => refuse!("{family} is a text-only family. Leave out the pictures and video."),
            (Some(vision), None) => request
                .pictures
                .iter()
                .map(|picture| Medium::picture(vision, picture, request.patch_cap))
                .collect(),
            (Some(_), Some(_)) if count > 0 => {
                refuse!("a request holds pictures or one video, not both. Make two requests.")
            }
            (Some(vision), Some(video)) => match &vision.video {
                Some(input) => {
                    Ok(vec![Medium::video(vision, &input.processor, input.frames_per_patch, video)?])
                }
                None => refuse!(
                    "this {family} checkpoint takes no video. Video needs a family that has it (`parity families`), and a video processor that fits the tower."
                ),
            },
        }
    }
}

fn check_placeholders(prompt: &str, placeholder: &str, media: usize) -> Result<()> {
    let found = prompt.matches(placeholder).count();
    if found != media {
        refuse!(
            "the prompt has {found} `{placeholder}` placeholders for {media} pictures or videos. Each needs exactly one, \
             which the chat template supplies: remove any from the text."
        );
    }
    Ok(())
}

/// Each medium's one placeholder becomes exactly as many as it has features.
fn expand(prompt: &str, placeholder: &str, vision: &Vision, media: &[Medium]) -> String {
    let pieces: Vec<&str> = prompt.split(placeholder).collect();
    let mut expanded = pieces[0].to_owned();
    for (medium, piece) in media.iter().zip(&pieces[1..]) {
        let runs = vision.token_grids(medium.grid);
        let view =
            |at: usize| placeholder.repeat(if at < vision.placed_views { runs[at].count() } else { 0 });
        expanded += &medium.processor(vision).sizing.expansion(&medium.layout, &view);
        expanded += piece;
    }
    expanded
}

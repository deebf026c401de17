//! What a request's rows stand for, so that the report's page can draw an error where it lies.

use serde::{Deserialize, Serialize};

use super::{PictureLayout, RequestId};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RowLabels {
    pub request: RequestId,
    /// The prompt's tokens as text: one list for each sequence of the batch.
    pub tokens: Vec<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pictures: Option<RebuiltPictures>,
}

impl RowLabels {
    /// A longer prompt is not spelled out.
    pub const MOST_TOKENS: usize = 16_384;
}

/// The pictures of a trace, made again from the pixels that its model was given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RebuiltPictures {
    pub layout: PictureLayout,
    /// A JPEG in base64 for each frame of the layout.
    pub views: Vec<String>,
    /// The stages whose rows are patches, in the order of the input.
    pub in_input_order: Vec<String>,
    /// The stages whose rows are patches, window by window.
    pub in_window_order: Vec<String>,
    /// Whether each picture has as many rows as the largest, with its own first.
    pub is_padded: bool,
}

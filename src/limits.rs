//! Every size limit on input. Each is checked before the allocation that it guards.
//! `docs/inputs.md` states them for users.

pub const TEXT_FILE_BYTES: u64 = 256 << 20;
pub const SAFETENSORS_HEADER_BYTES: usize = 32 << 20;
pub const NPY_HEADER_BYTES: usize = 64 << 10;
pub const TENSORS_PER_FILE: usize = 250_000;
/// Sub-folders within a folder of `.npy` files.
pub const FOLDER_DEPTH: usize = 16;
pub const TENSOR_RANK: usize = 16;
/// In a torch file: the opcodes of its pickle, the nesting of its containers, and the name that their keys make.
pub const PICKLE_STEPS: usize = 1 << 24;
pub const PICKLE_DEPTH: usize = 64;
pub const TENSOR_NAME_BYTES: usize = 4096;
/// One compressed member of an `.npz`, once unpacked. Stored members are mapped and have no limit.
pub const UNPACKED_TENSOR_BYTES: u64 = 8 << 30;
/// Any one width, count or vocabulary size in a config.
pub const CONFIG_SIZE: usize = 1 << 24;
pub const LAYERS: usize = 1024;
pub const PICTURE_BYTES: u64 = 512 << 20;
pub const PICTURE_PIXELS: usize = 128_000_000;
pub const PICTURES_PER_REQUEST: usize = 64;
pub const VIDEO_FRAMES: usize = 768;
pub const PATCHES_PER_REQUEST: usize = 65_536;
pub const PROMPT_BYTES: usize = 1 << 20;
pub const CONTEXT_TOKENS: usize = 32_768;
pub const SLOTS: usize = 64;
/// Instructions that a chat template may run.
pub const TEMPLATE_STEPS: u64 = 10_000_000;
pub const REQUEST_BODY_BYTES: usize = 32 << 20;
pub const REQUEST_MESSAGES: usize = 4096;
/// The members of all of a request's content lists together.
pub const REQUEST_PARTS: usize = 4096;
/// The JSON of one option that the server reads. A key that it ignores has no limit of its own.
pub const REQUEST_OPTION_BYTES: usize = 64 << 10;
/// One reply of a server that is judged.
pub const REPLY_BYTES: usize = 32 << 20;
pub const STOP_STRINGS: usize = 64;
pub const STOP_BYTES: usize = 256;
pub const TOP_LOGPROBS: usize = 20;

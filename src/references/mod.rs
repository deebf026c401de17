//! What a port is judged against: the live oracle, goldens that recorded it, or another dump.

pub mod dump;
pub mod golden;
pub mod identities;
pub mod oracle;
pub mod weights;

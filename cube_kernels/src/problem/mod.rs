//! What is asked, and of which card: plain data.

mod band;
mod fp8_rows;
mod hardware;
mod hurry;
mod sequences;
mod sizes;
mod tensors;

pub use band::{Band, MAX_LENGTH};
pub use fp8_rows::{HIGHEST_SCALE, LARGEST_E4M3, PIECE, e4m3_byte, e4m3_words, lowest_scale};
pub use hardware::{Hardware, HopperSupport};
pub use hurry::{is_worth_hurrying, may_hurry};
pub use sequences::Sequences;
pub use sizes::{Arrangement, Bias, Lengths, MOST_SHARING_QUERIES, Precision, Problem, SMALLEST_PAGE};
pub use tensors::{Gradients, Incoming, Inputs, Outline, Outputs, Prefixes};

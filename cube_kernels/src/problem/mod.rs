//! What is asked, and of which card: plain data.

mod band;
mod hardware;
mod hurry;
mod sequences;
mod sizes;
mod tensors;

pub use band::{Band, MAX_LENGTH};
pub use hardware::{Hardware, HopperSupport};
pub use hurry::is_worth_hurrying;
pub use sequences::Sequences;
pub use sizes::{Arrangement, Bias, Lengths, Precision, Problem};
pub use tensors::{Gradients, Incoming, Inputs, Outline, Outputs};

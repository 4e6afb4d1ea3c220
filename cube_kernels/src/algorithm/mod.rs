//! Attention's arithmetic, written once for all engines: the online softmax, the merge, and the gradients.
//!
//! An engine supplies tile loads, tile products, and the [`Fragment`](crate::tile::Fragment) that maps a unit's registers
//! to rows and columns.

mod capture_gradient;
mod combine;
mod e4m3;
mod fresh_seed;
mod lanes;
mod output;
mod recompute;
mod rounds;
mod rows;
mod scores;
mod shared_prefix;
mod sink_gradient;
mod softmax;

pub use capture_gradient::CaptureGradients;
pub use combine::{Partials, SplitKv};
pub use e4m3::{load_e4m3, to_e4m3};
pub use fresh_seed::refresh_seed;
pub use lanes::Lanes;
pub use output::{Output, Targets};
pub use recompute::{Normalizers, Statistics, StatisticsLaunch, Weights, delta_for_keys};
pub use rounds::{Round, rounds_for};
pub use rows::{Columns, Rows, Scale};
pub use sink_gradient::{may_sum_sink_by_score, sum_sink_gradient};
pub use softmax::{FinishedRow, Softmax};

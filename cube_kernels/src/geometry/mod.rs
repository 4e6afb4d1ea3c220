//! Which keys a query sees, and where they lie: sequences, bands, tilings and pages.
//!
//! *Rows* are what a cube owns: queries, or keys in a *transposed* kernel. *Columns* are what its mainloop steps over.

mod bounds;
mod indices;
mod job;
mod pages;
mod params;
mod segment;
mod tiling;

pub use bounds::Bounds;
pub use indices::Indices;
pub use job::{Job, Tier};
pub use pages::Pages;
pub use params::KernelParams;
pub use segment::{KeySource, NO_SEQUENCE, RowRange, Segment};
pub use tiling::{CELL, Tiling};

//! The Hopper forward pass.
//!
//! Each consumer warpgroup owns 64 of an item's queries. The producer and the consumers count the steps of all a cube's
//! items in one run of iterations, `iter`, so the pipelines never drain between items.

mod args;
mod consumer;
mod eight_bits;
mod epilogue;
mod kernel;
mod producer;
mod quantize;
mod step;

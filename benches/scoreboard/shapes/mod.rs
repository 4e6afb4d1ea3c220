//! The `models`, `random` and `wide` suites: shapes of every kind, each against its fastest peer.
//!
//! Compiling takes far longer than timing, so both sides first compile in many processes. They then take the card in turn.

mod call;
mod draw;
mod measure;
mod shape;
mod table;

pub use draw::draw;
pub use measure::graph_ms;
pub use shape::Shape;

use crate::{
    python,
    report::Times,
    timing::{assert_close, sync},
};
use burn::tensor::Device;
use burn_flash_attention::Engine;
use call::call;
use std::{env, process::Command, thread};

fn parsed(table: &str) -> Vec<Shape> {
    table.lines().skip(1).map(|line| line.parse().expect("the table is sound")).collect()
}

pub fn models() -> Vec<Shape> {
    parsed(include_str!("../../models.csv"))
}

pub fn wide() -> Vec<Shape> {
    parsed(include_str!("../../wide.csv"))
}

/// What a process does that [`run`] has started. It checks our results against the portable engine's, and leaves the
/// kernels in the disk cache.
pub fn prepare(shapes: &[Shape], device: &Device) {
    for shape in shapes {
        let [ours, expected] = {
            let call = call(shape, device);
            [None, Some(Engine::Portable)].map(|engine| call.results(engine))
        };
        ours.into_iter().zip(expected).for_each(|(got, expected)| assert_close(&shape.to_string(), got, expected));
        device.memory_cleanup();
    }
}

fn prepare_side_by_side(shapes: &[Shape]) -> Result<(), String> {
    let failed = |error: std::io::Error| format!("cannot start this program again: {error}");
    let count = thread::available_parallelism().map_or(1, usize::from).min(shapes.len());
    let start = |first: usize| {
        let own = shapes.iter().skip(first).step_by(count).map(|shape| format!("--prepare={shape}"));
        Command::new(env::current_exe()?).args(own).spawn()
    };
    let children = (0..count).map(start).collect::<Result<Vec<_>, _>>().map_err(failed)?;
    let statuses = children.into_iter().map(|mut child| child.wait()).collect::<Result<Vec<_>, _>>().map_err(failed)?;
    statuses.iter().all(|status| status.success()).then_some(()).ok_or("a shape has failed its check".into())
}

/// `python` runs the peers, if they are wanted.
pub fn run(suite: &'static str, shapes: &[Shape], python: Option<&str>, device: &Device) -> Result<(), String> {
    prepare_side_by_side(shapes)?;
    let mut times = Times::new(suite);
    for shape in shapes {
        let measured = measure::measure(shape, &*call(shape, device), device);
        measured.into_iter().for_each(|(pass, ms)| times.record(&shape.name, pass, "ours", ms));
        device.memory_cleanup();
    }
    sync(device);
    let Some(python) = python else { return Ok(()) };
    let lines = shapes.iter().map(Shape::to_string);
    let outcome = python::run(python, include_str!("../../shapes.py"), lines, |line| times.read(line));
    if suite == "wide" {
        table::print_rates(&times, shapes)
    } else {
        table::print(&times, shapes)
    }
    outcome
}

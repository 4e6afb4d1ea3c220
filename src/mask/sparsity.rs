//! Measuring and drawing a mask.

use super::Mask;
use crate::{
    AttentionError,
    check::{check_captures, check_devices, check_sizes},
    reference::{Evaluator, unrolled},
    rule::{Builder, Expression},
};
use burn::{
    backend::TensorMetadata,
    tensor::{DType, Device},
};
use burn_flash_attention_kernels::{Arrangement, CELL, rule::Rule};
use std::fmt;

/// The most characters of a picture, down or across.
const PICTURE_SIDE: usize = 32;

/// How much of the score matrix a mask keeps. Printing it draws the mask.
#[derive(Debug, Clone, PartialEq)]
pub struct Sparsity {
    pairs: u64,
    visible_pairs: u64,
    /// Hidden, partly visible and wholly visible.
    tiles: [u64; 3],
    /// The visible pairs and all pairs under each character, for the first batch entry and head.
    picture: Vec<Vec<(u64, u64)>>,
}

impl Mask {
    /// Measures the mask for scores of `shape`, `[B, Hq, Sq, Sk]`.
    ///
    /// This is for looking at a mask, not for every step: it evaluates all pairs in plain Burn ops, 64
    /// queries at a time, and waits for the results.
    pub fn sparsity(&self, shape: [usize; 4], device: &Device) -> Result<Sparsity, AttentionError> {
        check_sizes(shape)?;
        let mut builder = Builder::for_call(Arrangement::Dense);
        let keep = builder.import(&Expression::of(|at| self.condition(at)), None);
        let program = builder.finish(Rule { keep: Some(keep), ..Rule::default() }, None)?;
        check_devices(
            device,
            program.captures.iter().map(|capture| (capture.name, Device::new(capture.tensor.device()))),
        )?;
        check_captures(&program, Arrangement::Dense, Some(shape[0]), [shape[1], shape[2], shape[3]], false)?;

        let [_, _, queries, keys] = shape;
        let step = queries.max(keys).div_ceil(PICTURE_SIDE).max(1);
        let picture = vec![vec![(0, 0); keys.div_ceil(step)]; queries.div_ceil(step)];
        let mut sparsity = Sparsity { pairs: 0, visible_pairs: 0, tiles: [0; 3], picture };
        if shape.contains(&0) {
            return Ok(sparsity);
        }
        let program = unrolled(&program);
        let keep = program.rule.keep.expect("the mask is the program");
        for first in (0..queries).step_by(CELL) {
            let rows = first..queries.min(first + CELL);
            let visible = Evaluator::new(&program, shape, rows.clone(), DType::F32, device).condition(keep);
            // The batch entries and heads that the mask does not tell apart are evaluated once.
            let [batch, heads, ..] = visible.dims();
            let copies = (shape[0] * shape[1] / (batch * heads)) as u64;
            let visible: Vec<bool> = visible.expand([batch, heads, rows.len(), keys]).into_data().iter().collect();
            visible.chunks(rows.len() * keys).for_each(|strip| sparsity.count(strip, keys, copies));
            sparsity.draw(&visible[..rows.len() * keys], first, keys, step);
        }
        Ok(sparsity)
    }
}

impl Sparsity {
    fn count(&mut self, strip: &[bool], keys: usize, copies: u64) {
        for first in (0..keys).step_by(CELL) {
            let tile = || strip.chunks(keys).flat_map(|row| &row[first..keys.min(first + CELL)]);
            let (pairs, visible) = (tile().count() as u64, tile().filter(|&&visible| visible).count() as u64);
            self.pairs += pairs * copies;
            self.visible_pairs += visible * copies;
            self.tiles[usize::from(visible > 0) + usize::from(visible == pairs)] += copies;
        }
    }

    fn draw(&mut self, strip: &[bool], first_query: usize, keys: usize, step: usize) {
        for (index, &visible) in strip.iter().enumerate() {
            let (shown, all) = &mut self.picture[(first_query + index / keys) / step][index % keys / step];
            *shown += u64::from(visible);
            *all += 1;
        }
    }

    /// The share of the pairs of a query and a key that the mask keeps, from 0 to 1.
    pub fn visible(&self) -> f64 {
        self.visible_pairs as f64 / self.pairs.max(1) as f64
    }

    /// The share of the 64 x 64 tiles in which it keeps nothing. Kernels skip these.
    pub fn empty_tiles(&self) -> f64 {
        self.tile_share(0)
    }

    /// The share of the tiles in which it keeps some pairs. Kernels evaluate the mask in these.
    pub fn partial_tiles(&self) -> f64 {
        self.tile_share(1)
    }

    /// The share of the tiles in which it keeps every pair.
    pub fn full_tiles(&self) -> f64 {
        self.tile_share(2)
    }

    fn tile_share(&self, class: usize) -> f64 {
        self.tiles[class] as f64 / self.tiles.iter().sum::<u64>().max(1) as f64
    }
}

/// The figures, then the first batch entry and head, with queries down and keys across.
impl fmt::Display for Sparsity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [visible, empty, partial, full] =
            [self.visible(), self.empty_tiles(), self.partial_tiles(), self.full_tiles()].map(|share| share * 100.0);
        write!(f, "{visible:.1}% visible; tiles {empty:.1}% empty, {partial:.1}% partial, {full:.1}% full")?;
        for row in &self.picture {
            writeln!(f)?;
            for &(shown, all) in row {
                f.write_str(["· ", "░░", "██"][usize::from(shown > 0) + usize::from(shown == all)])?;
            }
        }
        Ok(())
    }
}

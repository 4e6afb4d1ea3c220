//! Summing the rows of a matrix in a fixed order, for the gradients of biases and gains.

use crate::launch::{Binding, Buffer, DeviceTensor, Launcher, Matrix, Real, View, real};
use cubecl::{ir::ElemType, prelude::*};

/// The loads that a unit has in flight.
const BURST: usize = 16;
/// More rows are summed in two launches.
const MOST_ROWS_AT_ONCE: usize = 64;

#[derive(CubeType, CubeLaunch)]
struct Args {
    terms: View,
    /// Contiguous, with a row for each share.
    sums: Buffer,
    rows: usize,
    shares: usize,
}

/// A unit takes one column of every so many rows.
#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    let (share, column) = (ABSOLUTE_POS / args.terms.channels, ABSOLUTE_POS % args.terms.channels);
    if share < args.shares {
        let mut total = real(0.0);
        for first in range_stepped(share, args.rows, BURST * args.shares) {
            let mut burst = real(0.0);
            #[unroll]
            for member in 0..BURST {
                let row = first + member * args.shares;
                let term = args.terms.load(min(row, args.rows - 1) * args.terms.row_stride, column);
                burst += select(row < args.rows, term, real(0.0));
            }
            total += burst;
        }
        args.sums.store::<Real>(ABSOLUTE_POS, total);
    }
}

/// A tensor that is a [`Matrix`], as the only head of a batch of one.
pub(super) fn as_matrix(tensor: &DeviceTensor) -> DeviceTensor {
    Matrix::of(tensor).expect("the caller has checked it").as_batch(tensor)
}

impl Launcher<'_> {
    /// The sum of all the rows of a tensor that is a [`Matrix`], as `dtype`.
    pub(super) fn sum_rows(&self, terms: &DeviceTensor, dtype: ElemType) -> DeviceTensor {
        let sum = |terms: &DeviceTensor, shares: usize, dtype| {
            let (terms, columns) = (as_matrix(terms), terms.shape[terms.shape.len() - 1]);
            let sums = self.empty(&[shares, columns][usize::from(shares == 1)..], dtype);
            self.address([&terms]);
            let args =
                ArgsLaunch { terms: View::read(&terms), sums: Binding::write(&sums), rows: terms.shape[2], shares };
            self.launch::<Args, ()>(self.elementwise("attention_sum_rows", sums.len()), kernel::expand, args, ());
            sums
        };
        match as_matrix(terms).shape[2] {
            ..=MOST_ROWS_AT_ONCE => sum(terms, 1, dtype),
            rows => sum(&sum(terms, rows.isqrt(), self.real), 1, dtype),
        }
    }
}

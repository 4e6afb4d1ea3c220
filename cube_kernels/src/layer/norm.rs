//! A layer norm or an RMS norm of each row of a matrix, in one launch; and its gradients.
//!
//! ```text
//! forward:   c = x - mean(x), or x;  n = c / rms(c);  y = n * gain + bias
//! backward:  dgain += dy * n;  dbias += dy;  g = dy * gain;  dc = (g - n * mean(g * n)) / rms(c);  dx = dc - mean(dc), or dc
//! ```

use super::{
    column_sum::as_matrix,
    lane::{HeadLane, HeadRow, HeadShape, as_row},
};
use crate::launch::{DeviceTensor, Launcher, Real, Spec, View, real};
use cubecl::{ir::ElemType, prelude::*};

/// The channels of a unit on a GPU, unless a cube would be too large.
const UNIT_CHANNELS: usize = 8;
/// In backward, each has partial sums of the gradients of the gain and the bias.
const CUBES_PER_MULTIPROCESSOR: usize = 8;

/// The settings of a norm. Its tensors of rows are those that a [`LayerProduct`] takes.
#[derive(Debug, Clone, Copy)]
pub struct RowNorm {
    /// Whether it subtracts the mean.
    pub centres: bool,
    /// What it adds to the mean square.
    pub epsilon: f64,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    input: View,
    output: View,
    gain: View,
    /// In forward, if there is one.
    bias: View,
    /// These three are for backward, and the last only for a bias. Each cube has a row of partial sums.
    incoming: View,
    gain_gradient: View,
    bias_gradient: View,
    epsilon: InputScalar,
    rows: i32,
    cubes: i32,
}

#[cube]
fn row_of(view: &View, row: i32) -> HeadRow {
    HeadRow { offset: view.offset(0i32, 0i32, row), exists: true.runtime() }
}

#[cube]
fn kernel(args: &Args, #[comptime] config: (HeadShape, bool)) {
    let (centres, cube) = (comptime!(config.1), CUBE_POS as i32);
    let mut lane = HeadLane::new(comptime!(config.0));
    let (gains, ones) = (lane.load_vector(&args.gain), lane.filled(real(1.0)));
    let mut to_gains = lane.filled(real(0.0));
    let mut to_biases = lane.filled(real(0.0));
    let is_backward = args.incoming.buffer.is_bound();
    for row in range_stepped(select(cube < args.cubes, cube, args.rows), args.rows, args.cubes) {
        let mut normed = lane.load(&args.input, row_of(&args.input, row));
        let mut results = if comptime!(is_backward) {
            lane.load(&args.incoming, row_of(&args.incoming, row))
        } else if args.bias.buffer.is_bound() {
            lane.load_vector(&args.bias)
        } else {
            lane.filled(real(0.0))
        };
        if centres {
            lane.centre(&mut normed);
        }
        let factor = lane.normalize(&mut normed, args.epsilon.get::<Real>());
        if comptime!(is_backward) {
            lane.add_products(&mut to_gains, &results, &normed);
            lane.add_products(&mut to_biases, &results, &ones);
            lane.multiply(&mut results, &gains);
            lane.differentiate_norm(&mut results, &normed, factor);
            if centres {
                lane.centre(&mut results);
            }
        } else {
            lane.add_products(&mut results, &normed, &gains);
        }
        lane.store(&args.output, row_of(&args.output, row), &results);
    }
    if comptime!(is_backward) {
        if cube < args.cubes {
            lane.store(&args.gain_gradient, row_of(&args.gain_gradient, cube), &to_gains);
            if args.bias_gradient.buffer.is_bound() {
                lane.store(&args.bias_gradient, row_of(&args.bias_gradient, cube), &to_biases);
            }
        }
    }
}

impl RowNorm {
    /// The most channels of a row.
    pub const WIDEST: usize = 16_384;

    /// The arguments that both passes have, and the tensor that they write.
    fn bind(self, launcher: &Launcher<'_>, input: &DeviceTensor, gain: &DeviceTensor) -> (ArgsLaunch, DeviceTensor) {
        let (rows, output) = (as_matrix(input), launcher.empty(&input.shape, input.dtype));
        launcher.address([input, &output]);
        let args = ArgsLaunch {
            input: View::read(&rows),
            output: View::write(&as_matrix(&output)),
            gain: as_row(gain),
            bias: View::absent(),
            incoming: View::absent(),
            gain_gradient: View::absent(),
            bias_gradient: View::absent(),
            epsilon: InputScalar::new(self.epsilon, launcher.real),
            rows: rows.shape[2] as i32,
            cubes: rows.shape[2] as i32,
        };
        (args, output)
    }

    fn launch(self, launcher: &Launcher<'_>, name: &'static str, args: ArgsLaunch, size: usize) {
        let lanes = launcher.hardware.units_per_cube(size.div_ceil(UNIT_CHANNELS).next_multiple_of(32).min(256));
        let (shape, cubes) =
            (HeadShape { size, pairs: 0, is_interleaved: false, lanes, heads: 1 }, args.cubes as usize);
        launcher.launch::<Args, (HeadShape, bool)>(
            Spec { name, units: lanes, cubes },
            kernel::expand,
            args,
            (shape, self.centres),
        );
    }

    /// Queues the norm of each row of `input`.
    pub fn forward(
        self,
        client: &Client,
        input: &DeviceTensor,
        gain: &DeviceTensor,
        bias: Option<&DeviceTensor>,
    ) -> DeviceTensor {
        let launcher = Launcher::for_values(client, input.dtype);
        let (args, output) = self.bind(&launcher, input, gain);
        self.launch(
            &launcher,
            "attention_norm",
            ArgsLaunch { bias: bias.map_or_else(View::absent, as_row), ..args },
            gain.len(),
        );
        output
    }

    /// Queues the gradients of `input`, of the gain, and of a bias if that has a type.
    pub fn backward(
        self,
        client: &Client,
        [input, incoming]: [&DeviceTensor; 2],
        gain: &DeviceTensor,
        bias: Option<ElemType>,
    ) -> Vec<DeviceTensor> {
        let launcher = Launcher::for_values(client, input.dtype);
        let (args, output) = self.bind(&launcher, input, gain);
        let cubes = (args.rows as usize).min(CUBES_PER_MULTIPROCESSOR * launcher.hardware.multiprocessors);
        let sums = [Some(gain.dtype), bias]
            .map(|dtype| Some((launcher.empty(&[1, 1, cubes, gain.len()], launcher.real), dtype?)));
        let [gain_gradient, bias_gradient] =
            sums.each_ref().map(|sums| sums.as_ref().map_or_else(View::absent, |(sums, _)| View::write(sums)));
        launcher.address([incoming]);
        let args = ArgsLaunch {
            incoming: View::read(&as_matrix(incoming)),
            gain_gradient,
            bias_gradient,
            cubes: cubes as i32,
            ..args
        };
        self.launch(&launcher, "attention_norm_backward", args, gain.len());
        [output].into_iter().chain(sums.iter().flatten().map(|(sums, dtype)| launcher.sum_rows(sums, *dtype))).collect()
    }
}

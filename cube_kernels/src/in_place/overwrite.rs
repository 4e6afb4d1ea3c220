//! Copying one tensor into the memory of another.

use crate::launch::{Binding, Buffer, DeviceTensor, Launcher};
use cubecl::{ir::FloatKind, prelude::*};

/// Why a tensor cannot be overwritten.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// A stride is zero, or too short for the axes inside it.
    #[error("its elements share memory, as after `expand`; make it with `zeros` or `from_data`")]
    Overlapping,
    /// Its memory is in an order that strides cannot describe.
    #[error("it is stored in tiles; make it with `zeros` or `from_data`")]
    Tiled,
    /// Replays would change the tensor without outdating the tables that were made from it.
    #[error("a graph is being captured; overwrite its inputs between the replays")]
    Capturing,
}

#[derive(CubeType, CubeLaunch)]
struct Axis {
    size: usize,
    target_stride: usize,
    source_stride: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    target: Buffer,
    source: Buffer,
    /// The innermost first.
    axes: Sequence<Axis>,
    len: usize,
}

#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        let mut rest = ABSOLUTE_POS;
        let mut to = 0usize;
        let mut from = 0usize;
        #[unroll]
        for number in 0..args.axes.len() {
            let axis = &args.axes[number];
            to += rest % axis.size * axis.target_stride;
            from += rest % axis.size * axis.source_stride;
            rest /= axis.size;
        }
        args.target.copy_from(to, &args.source, from);
    }
}

fn copy(launcher: &Launcher<'_>, target: &DeviceTensor, source: &DeviceTensor) {
    let mut axes = SequenceArg::new();
    for axis in (0..target.shape.len()).rev() {
        let (target_stride, source_stride) = (target.strides[axis], source.strides[axis]);
        axes.push(AxisLaunch { size: target.shape[axis], target_stride, source_stride });
    }
    let args = ArgsLaunch { target: Binding::replace(target), source: Binding::read(source), axes, len: target.len() };
    launcher.launch::<Args, ()>(launcher.elementwise("attention_overwrite", target.len()), kernel::expand, args, ());
}

fn overlaps_itself(tensor: &DeviceTensor) -> bool {
    let mut axes: Vec<_> = tensor.strides.iter().zip(&tensor.shape).filter(|&(_, &size)| size > 1).collect();
    axes.sort();
    let reach =
        |reached: usize, (&stride, &size): (&usize, &usize)| (stride > reached).then(|| reached + stride * (size - 1));
    axes.into_iter().try_fold(0, reach).is_none()
}

/// Queues a copy of `source` into `target`, which has the same shape and type.
pub fn overwrite(client: &Client, target: &DeviceTensor, source: &DeviceTensor) -> Result<(), Refusal> {
    if client.is_capturing() {
        return Err(Refusal::Capturing);
    }
    if overlaps_itself(target) {
        return Err(Refusal::Overlapping);
    }
    let launcher = Launcher::new(client, ElemType::Float(FloatKind::F32));
    launcher.address([target, source]);
    if source.handle.can_mut() {
        copy(&launcher, target, source);
    } else {
        // It may be a view of the target.
        let staged = launcher.empty(&source.shape, source.dtype);
        copy(&launcher, &staged, source);
        copy(&launcher, target, &staged);
    }
    target.end_version();
    Ok(())
}

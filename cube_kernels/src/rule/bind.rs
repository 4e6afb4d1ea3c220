//! A rule as a kernel argument: its graph at compile time, its scalars and tensors at run time.

use super::{
    derivative,
    expressions::{Params, Rule},
    graph::{Id, Node},
};
use crate::launch::{Binding, Buffer, BufferExpand, DeviceTensor, Real, opaque_cube_type};
use cubecl::{intrinsic, prelude::*};
use std::{rc::Rc, sync::Arc};

/// The host side of [`RuleArgs`].
#[derive(Clone)]
pub struct RuleBinding {
    pub rule: Arc<Rule>,
    pub params: Params,
    pub real: ElemType,
    pub captures: Vec<DeviceTensor>,
    /// By capture number, where a capture's gradient is summed.
    pub gradients: Vec<Option<DeviceTensor>>,
}

type BufferKey = <Buffer as LaunchArg>::CompilationArg;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RuleKey {
    rule: Arc<Rule>,
    ints: usize,
    floats: Vec<InputScalarCompilationArg>,
    /// The values, the gradient and the rank of each capture.
    captures: Vec<(BufferKey, BufferKey, usize)>,
}

pub(super) struct Axis {
    /// The largest valid index.
    pub last: NativeExpand<i32>,
    pub stride: NativeExpand<usize>,
    /// The stride in the gradient, which is contiguous.
    pub gradient_stride: NativeExpand<usize>,
}

pub(super) struct Capture {
    pub values: BufferExpand,
    pub gradient: BufferExpand,
    pub axes: Vec<Axis>,
}

/// A read of a learned tensor by the score rule.
#[derive(Clone, Copy)]
pub struct LearnedLoad {
    pub load: Id,
    /// The derivative of the score to the element read.
    pub derivative: Id,
}

/// A rule inside a kernel that is being built.
pub(super) struct Bound {
    /// The caller's rule, with the derivatives below added to its graph.
    pub rule: Rule,
    /// The derivative of the score to the dot product, unless it is one.
    pub slope: Option<Id>,
    pub learned: Vec<LearnedLoad>,
    pub ints: Vec<NativeExpand<i32>>,
    pub floats: Vec<NativeExpand<Real>>,
    pub captures: Vec<Capture>,
}

/// A rule as a kernel argument. A [`Site`](super::Site) evaluates it.
pub struct RuleArgs;

#[derive(Clone)]
pub struct RuleArgsExpand(pub(super) Rc<Bound>);

opaque_cube_type!(RuleArgs, RuleArgsExpand);

#[cube]
impl RuleArgs {
    pub fn has_key_limit(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.0.rule.key_limit.is_some())
    }
}

impl LaunchArg for RuleArgs {
    type RuntimeArg = RuleBinding;
    type CompilationArg = RuleKey;

    fn register(binding: RuleBinding, launcher: &mut KernelLauncher) -> RuleKey {
        let Params { ints, floats } = &binding.params;
        ints.iter().for_each(|&value| <i32 as LaunchArg>::register(value, launcher));
        let floats = floats
            .iter()
            .map(|&value| InputScalar::register(InputScalar::new(value, binding.real), launcher))
            .collect();
        let captures = binding.captures.iter().enumerate().map(|(number, tensor)| {
            for axis in 0..tensor.shape.len() {
                <i32 as LaunchArg>::register(
                    i32::try_from(tensor.shape[axis].saturating_sub(1)).unwrap_or(i32::MAX),
                    launcher,
                );
                <usize as LaunchArg>::register(tensor.strides[axis], launcher);
                <usize as LaunchArg>::register(tensor.shape[axis + 1..].iter().product(), launcher);
            }
            let gradient = binding.gradients.get(number).and_then(Option::as_ref);
            (
                Buffer::register(Binding::read(tensor), launcher),
                Buffer::register(gradient.map_or_else(Binding::absent, Binding::atomic), launcher),
                tensor.shape.len(),
            )
        });
        RuleKey { captures: captures.collect(), rule: binding.rule, ints: ints.len(), floats }
    }

    fn expand(key: &RuleKey, builder: &mut KernelBuilder) -> RuleArgsExpand {
        let ints = (0..key.ints).map(|_| i32::expand(&(), builder)).collect();
        let floats = key.floats.iter().map(|float| InputScalar::expand(float, builder).expand.into()).collect();
        let captures = key.captures.iter().map(|(values, gradient, rank)| Capture {
            axes: (0..*rank)
                .map(|_| Axis {
                    last: i32::expand(&(), builder),
                    stride: usize::expand(&(), builder),
                    gradient_stride: usize::expand(&(), builder),
                })
                .collect(),
            values: Buffer::expand(values, builder),
            gradient: Buffer::expand(gradient, builder),
        });
        let captures = captures.collect();

        let mut rule = Rule::clone(&key.rule);
        let slope = derivative::slope(&mut rule.graph, rule.score);
        let mut loads = rule.graph.reachable(rule.score);
        loads.retain(
            |&id| matches!(*rule.graph.node(id), Node::Load { capture, .. } if key.captures[capture].1.is_some()),
        );
        let derivatives = rule.score.map(|score| derivative::derivatives(&mut rule.graph, score, &loads));
        let learned = (loads.into_iter().zip(derivatives.unwrap_or_default()))
            .filter_map(|(load, derivative)| Some(LearnedLoad { load, derivative: derivative? }))
            .collect();
        RuleArgsExpand(Rc::new(Bound { rule, slope, learned, ints, floats, captures }))
    }
}

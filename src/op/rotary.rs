//! The kernels that normalise and turn q and k, as Burn's operations.

use super::{
    cube::{as_batch, element, lower},
    custom::Operation,
    graph::{Derivative, Primitive, tracked},
    plain, primitive,
};
use burn::{
    backend::{Cube, TensorMetadata, ops::FloatTensorOps},
    tensor::{DType, Int, Shape, Tensor},
};
use burn_flash_attention_kernels::{DeviceTensor, Turning};
use cubecl::prelude::Client;
use std::{array, vec};

/// How some tokens turn. All its tensors are on one CubeCL device.
pub(crate) struct Turned {
    pub positions: Tensor<1, Int>,
    /// They have no gradient.
    pub frequencies: Option<Tensor<1>>,
    pub is_interleaved: bool,
    /// The gain and the epsilon for q, and those for k.
    pub norms: [Option<(Tensor<1>, f64)>; 2],
}

/// The same, without autodiff.
#[derive(Debug, Clone)]
struct Launches {
    positions: Primitive,
    frequencies: Option<Primitive>,
    is_interleaved: bool,
    norms: [Option<(Primitive, f64)>; 2],
}

type Tensors = vec::IntoIter<DeviceTensor>;

fn take<const N: usize>(tensors: &mut Tensors) -> [DeviceTensor; N] {
    array::from_fn(|_| tensors.next().expect("an operation gets the tensors that it was queued with"))
}

impl Launches {
    fn new(turned: &Turned) -> Self {
        let lowered = |tensor: &Tensor<1>| primitive(tensor.clone().into_dispatch());
        Self {
            positions: primitive(turned.positions.clone().into_dispatch()),
            frequencies: turned.frequencies.as_ref().map(lowered),
            is_interleaved: turned.is_interleaved,
            norms: turned.norms.each_ref().map(|norm| norm.as_ref().map(|(gain, epsilon)| (lowered(gain), *epsilon))),
        }
    }

    /// Queues a `launch`, which gets `inputs` with packs as batches.
    fn run(
        self,
        inputs: impl IntoIterator<Item = Primitive>,
        outputs: Vec<(Shape, DType)>,
        launch: impl Fn(&Client, Turning, &mut Tensors) -> Vec<DeviceTensor> + Send + Sync + 'static,
    ) -> vec::IntoIter<Primitive> {
        let (turns, is_interleaved) = (self.frequencies.is_some(), self.is_interleaved);
        let epsilons = self.norms.each_ref().map(|norm| norm.as_ref().map(|&(_, epsilon)| epsilon));
        let operation = Operation::new("flash_attention_rotary", outputs, move |client, tensors| {
            let tensors = &mut tensors.into_iter().map(lower).map(as_batch).collect::<Vec<_>>().into_iter();
            let ([positions], frequencies) = (take(tensors), turns.then(|| tensors.next()).flatten());
            let norms = epsilons.map(|epsilon| epsilon.and_then(|epsilon| Some((tensors.next()?, epsilon))));
            launch(client, Turning { positions, frequencies, is_interleaved, norms }, tensors)
        });
        let gains = self.norms.into_iter().flatten().map(|(gain, _)| gain);
        operation.run([self.positions].into_iter().chain(self.frequencies).chain(gains).chain(inputs))
    }
}

/// With the shapes and the type of q and k.
#[derive(Debug, Clone)]
struct Backward(Launches, [Shape; 2], DType);

/// The inputs are q, k and their gains.
impl Derivative<4> for Backward {
    fn needs(&self, _: [bool; 4]) -> [bool; 4] {
        array::from_fn(|input| self.0.norms.get(input).is_some_and(Option::is_some))
    }

    fn backward(
        self,
        needed: [Option<Primitive>; 4],
        incoming: Vec<Option<Primitive>>,
        _: [bool; 4],
    ) -> [Option<Primitive>; 4] {
        let Self(launches, shapes, dtype) = self;
        let (device, gains) =
            (launches.positions.device(), launches.norms.each_ref().map(|norm| Some(norm.as_ref()?.0.dtype())));
        let or_zeros = |(gradient, shape): (Option<Primitive>, Shape)| {
            gradient.unwrap_or_else(|| Cube::float_zeros(shape, &device, dtype.into()))
        };
        let inputs = incoming.into_iter().zip(shapes.clone()).map(or_zeros).chain(needed.into_iter().flatten());
        let of_gains = gains.into_iter().flatten().map(|dtype| (Shape::new([shapes[0][2]]), dtype));
        let outputs = shapes.iter().map(|shape| (shape.clone(), dtype)).chain(of_gains).collect();
        let mut results = launches.run(inputs, outputs, move |client, turning, tensors| {
            let incoming = take(tensors);
            let inputs = gains.map(|gain| gain.and_then(|_| tensors.next()));
            turning.backward(client, &incoming, &inputs, element(dtype))
        });
        let [q, k] = [(); 2].map(|()| results.next());
        let [of_q, of_k] = gains.map(|gain| gain.and_then(|_| results.next()));
        [q, k, of_q, of_k]
    }
}

impl Turned {
    /// q and k, as `dtype`.
    pub fn forward(self, heads: [Tensor<3>; 2], dtype: DType) -> [Tensor<3>; 2] {
        let (launches, shapes) = (Launches::new(&self), heads.each_ref().map(Tensor::shape));
        let backward = Backward(launches.clone(), shapes.clone(), heads[0].dtype());
        let [q, k] = heads.map(Tensor::into_dispatch);
        let turned = launches.run(
            [q.clone(), k.clone()].map(primitive),
            shapes.map(|shape| (shape, dtype)).into(),
            move |client, turning, tensors| turning.forward(client, &take(tensors), element(dtype)).into(),
        );
        let [of_q, of_k] = self.norms.map(|norm| norm.map(|(gain, _)| gain.into_dispatch()));
        let mut outputs = tracked([Some(q), Some(k), of_q, of_k], turned.collect(), backward);
        [(); 2].map(|()| Tensor::from_dispatch(outputs.next().expect("it has two outputs")))
    }

    /// q, in the type of the `pools`. k and v go into those, as in [`append`](super::append). Nothing is tracked.
    pub fn forward_into(self, heads: [Tensor<3>; 3], pools: &mut Vec<Tensor<4>>, places: Tensor<1, Int>) -> Tensor<3> {
        let of_pools = pools.iter().map(|pool| (pool.shape(), pool.dtype()));
        let outputs = [(heads[0].shape(), pools[0].dtype())].into_iter().chain(of_pools).collect();
        let inputs =
            heads.map(Tensor::into_dispatch).into_iter().chain(pools.iter().cloned().map(Tensor::into_dispatch));
        let inputs = inputs.chain([places.into_dispatch()]).map(primitive);
        let mut results = Launches::new(&self).run(inputs, outputs, |client, turning, tensors| {
            let (heads, pools, [places]) = (take(tensors), take(tensors), take(tensors));
            [turning.forward_into(client, &heads, &pools, &places)].into_iter().chain(pools).collect()
        });
        let q = plain(results.next().expect("it has three outputs"));
        *pools = results.map(plain).collect();
        q
    }
}

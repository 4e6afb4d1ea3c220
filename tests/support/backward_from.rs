//! Backward from a given gradient. Burn only offers it from ones, and multiplying by the gradient
//! first would add a kernel and lose the gradient's strides.

use burn::{
    backend::{
        Autodiff, Cube,
        autodiff::{
            checkpoint::{base::Checkpointer, strategy::NoCheckpointing},
            grads,
            ops::{Backward, Ops, OpsKind},
        },
        tensor::FloatTensor,
    },
    tensor::Tensor,
};

#[derive(Debug)]
struct Seed;

impl Backward<Cube, 1> for Seed {
    type State = FloatTensor<Cube>;

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut grads::Gradients, _: &mut Checkpointer) {
        // Fusion then skips the launch that would fill it with ones.
        drop(grads.consume::<Cube>(&ops.node));
        if let [Some(parent)] = ops.parents {
            grads.register::<Cube>(parent.id, ops.state);
        }
    }
}

/// A scalar whose `backward` hands `gradient`, exactly as it is, to `output`. For CubeCL devices.
pub fn seeded<const D: usize>(output: Tensor<D>, gradient: Tensor<D>) -> Tensor<1> {
    let plain = "a CubeCL tensor without autodiff";
    let scalar = Tensor::<1>::zeros([1], &gradient.device()).try_into_primitive::<Cube>().expect(plain);
    let output = output.try_into_primitive::<Autodiff<Cube>>().expect("a CubeCL tensor with autodiff");
    let OpsKind::Tracked(node) = Seed.prepare::<NoCheckpointing>([output.node()]).compute_bound().stateful() else {
        panic!("the output is not tracked");
    };
    Tensor::from_primitive::<Autodiff<Cube>>(node.finish(gradient.try_into_primitive::<Cube>().expect(plain), scalar))
}

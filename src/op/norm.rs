//! The kernels of a layer norm and an RMS norm, as Burn's operations.

use super::{
    cube::{element, laid_out, lower},
    custom::Operation,
    graph::{Derivative, Primitive, tracked},
    primitive,
};
use burn::{
    backend::TensorMetadata,
    tensor::{DType, Tensor},
};
use burn_flash_attention_kernels::{LayerProduct, RowNorm};

/// With the type of the bias, if there is one.
#[derive(Debug, Clone)]
struct Backward(RowNorm, Option<DType>);

/// The inputs are x, the gain and the bias.
impl Derivative<3> for Backward {
    fn needs(&self, _: [bool; 3]) -> [bool; 3] {
        [true, true, false]
    }

    fn backward(
        self,
        needed: [Option<Primitive>; 3],
        incoming: Vec<Option<Primitive>>,
        _: [bool; 3],
    ) -> [Option<Primitive>; 3] {
        let (Self(norm, bias), inputs) = (self, needed.into_iter().chain(incoming).flatten().collect::<Vec<_>>());
        let of_inputs = inputs[..2].iter().map(|input| (input.shape(), input.dtype()));
        let outputs = of_inputs.chain(bias.map(|dtype| (inputs[1].shape(), dtype))).collect();
        let operation = Operation::new("flash_attention_norm_backward", outputs, move |client, tensors| {
            let rows = [0, 2].map(|input| laid_out(tensors[input].clone(), LayerProduct::takes));
            norm.backward(client, rows.each_ref(), &lower(tensors[1].clone()), bias.map(element))
        });
        let mut results = operation.run(inputs);
        [(); 3].map(|()| results.next())
    }
}

/// The tensors fit each other and the kernel.
pub(crate) fn norm<const D: usize>(x: Tensor<D>, gain: Tensor<1>, bias: Option<Tensor<1>>, norm: RowNorm) -> Tensor<D> {
    let operation = Operation::new("flash_attention_norm", vec![(x.shape(), x.dtype())], move |client, tensors| {
        let (x, bias) = (laid_out(tensors[0].clone(), LayerProduct::takes), tensors.get(2).cloned().map(lower));
        vec![norm.forward(client, &x, &lower(tensors[1].clone()), bias.as_ref())]
    });
    let backward = Backward(norm, bias.as_ref().map(Tensor::dtype));
    let inputs = [Some(x.into_dispatch()), Some(gain.into_dispatch()), bias.map(Tensor::into_dispatch)];
    let out = operation.run(inputs.iter().flatten().cloned().map(primitive)).collect();
    Tensor::from_dispatch(tracked(inputs, out, backward).next().expect("it has an output"))
}

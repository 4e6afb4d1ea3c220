//! A linear layer and the gradients of its input and weight, each of which is one product of cuBLASLt's.

use super::{
    cube::laid_out,
    custom::Operation,
    graph::{Derivative, Primitive, tracked},
    primitive,
};
use crate::warning::{inform_once, warn_once};
use burn::{
    backend::{Cube, TensorMetadata, ops::FloatTensorOps},
    tensor::{DType, Device, Shape, Tensor},
};
use burn_flash_attention_kernels::{LayerProduct, is_worth_hurrying};

/// Whether cuBLASLt serves `device`. If not, this says so once.
pub(crate) fn has_library(device: &Device) -> bool {
    let found = crate::plan::client(device).map_or(Ok(false), |client| LayerProduct::is_available(&client));
    match &found {
        Ok(true) => (),
        Ok(false) => inform_once("linear layers take Burn's matrix product, since cuBLASLt serves only NVIDIA GPUs"),
        Err(reason) => {
            warn_once(format!("linear layers take Burn's matrix product, which is several times slower: {reason}"))
        }
    }
    found == Ok(true)
}

#[derive(Debug, Clone, Copy)]
struct Linear {
    dtype: DType,
    is_exact: bool,
}

impl Linear {
    /// The product of the first two `tensors`, plus a third for each column.
    fn multiply(self, tensors: Vec<Primitive>, transposes: [bool; 2], shape: Shape) -> Primitive {
        let [left, right, out] =
            [tensors[0].shape(), tensors[1].shape(), shape.clone()].map(|shape| shape.num_elements() as f64);
        let is_urgent =
            is_worth_hurrying(2.0 * (left * right * out).sqrt(), (left + right + out) * self.dtype.size() as f64);
        let product = LayerProduct { transposes, is_exact: self.is_exact, is_urgent };
        let operation =
            Operation::new("flash_attention_linear", vec![(shape.clone(), self.dtype)], move |client, tensors| {
                let [left, right] = [0, 1].map(|side| laid_out(tensors[side].clone(), LayerProduct::takes));
                let bias = tensors.get(2).map(|bias| laid_out(bias.clone(), |bias| bias.strides == [1]));
                vec![product.launch(client, [&left, &right], bias.as_ref(), &shape)]
            });
        Operation { is_urgent, ..operation }.run(tensors).next().expect("it has an output")
    }
}

/// The inputs are x, the weight and the bias.
impl Derivative<3> for Linear {
    fn needs(&self, [x, weight, _]: [bool; 3]) -> [bool; 3] {
        [weight, x, false]
    }

    fn backward(
        self,
        [x, weight, _]: [Option<Primitive>; 3],
        mut incoming: Vec<Option<Primitive>>,
        wanted: [bool; 3],
    ) -> [Option<Primitive>; 3] {
        let incoming = Cube::float_cast(incoming.remove(0).expect("there is one output"), self.dtype.into());
        let (shape, last) = (incoming.shape(), incoming.shape().num_dims() - 1);
        let to_x = weight.map(|weight| {
            let mut of_x = shape.clone();
            of_x[last] = weight.shape()[0];
            self.multiply(vec![incoming.clone(), weight], [false, true], of_x)
        });
        let to_weight = x.map(|x| {
            let of_weight = Shape::new([x.shape()[last], shape[last]]);
            self.multiply(vec![x, incoming.clone()], [true, false], of_weight)
        });
        let to_bias = wanted[2].then(|| {
            let sum = Operation::new(
                "flash_attention_bias_gradient",
                vec![(Shape::new([shape[last]]), self.dtype)],
                |client, mut tensors| {
                    vec![LayerProduct::sum_rows(client, &laid_out(tensors.remove(0), LayerProduct::takes))]
                },
            );
            sum.run([incoming]).next().expect("it has an output")
        });
        [to_x, to_weight, to_bias]
    }
}

/// The tensors fit each other, have one of the library's types, and are on a device that [has it](has_library).
pub(crate) fn linear<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    is_exact: bool,
) -> Tensor<D> {
    let (layer, mut shape) = (Linear { dtype: x.dtype(), is_exact }, x.shape());
    shape[D - 1] = weight.dims()[1];
    let inputs = [Some(x.into_dispatch()), Some(weight.into_dispatch()), bias.map(Tensor::into_dispatch)];
    let out = layer.multiply(inputs.iter().flatten().cloned().map(primitive).collect(), [false; 2], shape);
    Tensor::from_dispatch(tracked(inputs, vec![out], layer).next().expect("it has an output"))
}

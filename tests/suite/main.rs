//! tmp
use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::*;
fn main() {
    let device = Device::cuda(0).autodiff();
    for which in std::env::args().skip(1) {
        let (d, kind) = which.split_once(':').unwrap();
        let d: usize = d.parse().unwrap();
        let t = || Tensor::<4>::empty([1, 2, 512, d], (&device, DType::BF16)).require_grad();
        let a = Attention::new();
        let table = lookup(Tensor::<2>::empty([2, 257], &device).require_grad());
        let a = match kind {
            "full" => a,
            "causal" => a.mask(Mask::causal()),
            "softcap" => a.score(Score::softcap(50.0)),
            "alibi" => a.score(Score::alibi(Tensor::empty([2], &device))),
            "docs" => a.mask(Mask::documents(Tensor::<2, Int>::empty([1, 512], &device))),
            "portable" => a.engine(Engine::Portable),
            "table" => a
                .mask(Mask::keep(|at| at.distance.ge(0) | at.kv.lt(7)))
                .score(Score::from_fn(|score, at| score + table.at((at.head, at.distance.clamp(-128, 128) + 128)))),
            _ => panic!(),
        };
        let s = std::time::Instant::now();
        let q = t();
        let o = a.forward(q.clone(), t(), t());
        o.clone().into_data();
        let f = s.elapsed();
        let g = o.backward();
        q.grad(&g).unwrap().into_data();
        println!("{which} {f:?} {:?}", s.elapsed() - f);
    }
}

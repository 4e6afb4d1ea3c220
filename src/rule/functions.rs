//! The functions of a rule's floats. Few are operations of the graph: the rest are written in those, and so get their
//! derivatives from them.

use super::{
    FloatExpr, IntExpr,
    scalar::{binary, unary},
    select,
    trace::leaf,
};
use burn_flash_attention_kernels::rule::{Binary, Leaf, Unary};
use std::f64::consts::FRAC_2_SQRT_PI;

macro_rules! functions {
    ($($(#[$doc:meta])* $method:ident $op:ident),*) => {$(
        $(#[$doc])*
        pub fn $method(self) -> Self {
            unary(Unary::$op, self)
        }
    )*};
}

impl FloatExpr {
    pub(crate) fn score() -> Self {
        leaf(Leaf::Score)
    }

    functions! {
        /// `e` to this power.
        exp Exp,
        /// The natural logarithm.
        ln Ln,
        /// The logarithm to base 2. Unless `self` depends on the score, it is exact at the powers of two from
        /// 2^-30 to 2^30, so you can floor it.
        log2 Log2,
        /// The square root.
        sqrt Sqrt,
        /// The hyperbolic tangent.
        tanh Tanh,
        /// The sine, of radians.
        sin Sin,
        /// The cosine, of radians.
        cos Cos,
        /// Rounded down.
        floor Floor,
        /// `1 / self`.
        recip Recip,
        /// The arc tangent, in radians.
        atan Atan,
        /// The same value, through which no gradient flows.
        detach Detach
    }

    /// Rounded up.
    pub fn ceil(self) -> Self {
        -(-self).floor()
    }

    /// 2 to this power.
    pub fn exp2(self) -> Self {
        Self::from(2.0).powf(self)
    }

    /// `1 / (1 + exp(-self))`.
    pub fn sigmoid(self) -> Self {
        // The exponent is never positive, so nothing overflows, and small results keep their digits.
        let is_positive = self.ge(0.0);
        let small = select(is_positive, -self, self).exp();
        select(is_positive, 1.0, small) / (1.0 + small)
    }

    /// The tangent, of radians.
    pub fn tan(self) -> Self {
        self.sin() / self.cos()
    }

    /// The error function.
    pub fn erf(self) -> Self {
        // Off CUDA, CubeCL's has an absolute error of 1e-7, which would leave a small result no digit.
        let terms = [1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0].map(|term| term * FRAC_2_SQRT_PI);
        let series = terms.into_iter().map(Self::from).reduce(|sum, term| sum * (self * self) + term);
        select(self.abs().lt(0.0625), series.expect("there are terms") * self, unary::<Self, Self>(Unary::Erf, self))
    }

    /// `ln(1 + self)`, which keeps its digits near zero.
    pub fn log1p(self) -> Self {
        // The devices' own function forms this sum and no more. The second term is what its rounding has lost.
        let sum = 1.0 + self;
        sum.ln() + select(self.abs().lt(0.5), (self - (sum - 1.0)) / sum, 0.0).detach()
    }

    /// `exp(self) - 1`, which keeps its digits near zero.
    pub fn expm1(self) -> Self {
        // The second term is what the rounding of the power has lost.
        let power = self.exp();
        (power - 1.0) + select(self.abs().lt(0.5), power * (self - power.ln()), 0.0).detach()
    }

    /// `ln(1 + exp(self))`, which never overflows.
    pub fn softplus(self) -> Self {
        let is_positive = self.ge(0.0);
        select(is_positive, self, 0.0) + select(is_positive, -self, self).exp().log1p()
    }

    /// The hyperbolic sine.
    pub fn sinh(self) -> Self {
        (self.expm1() - (-self).expm1()) * 0.5
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Self {
        (self.exp() + (-self).exp()) * 0.5
    }

    /// To a float power.
    pub fn powf(self, exponent: impl Into<Self>) -> Self {
        binary(Binary::Pow, self, exponent.into())
    }

    /// To a fixed integer power, by multiplication.
    pub fn powi(self, exponent: i32) -> Self {
        let magnitude = exponent.unsigned_abs();
        let bits = (0..u32::BITS - magnitude.leading_zeros()).rev();
        let power =
            bits.fold(
                Self::from(1.0),
                |power, bit| if magnitude >> bit & 1 == 1 { power * power * self } else { power * power },
            );
        if exponent < 0 { power.recip() } else { power }
    }

    /// As Rust's `as i32`: it truncates, saturates, and gives 0 for NaN.
    pub fn int(self) -> IntExpr {
        unary(Unary::ToInt, self)
    }
}

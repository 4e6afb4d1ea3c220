//! The three scalar types of a rule, and their operators.

use super::trace::{Term, leaf, record};
use burn_flash_attention_kernels::rule::{Binary, Leaf, Node, Unary};
use std::ops;

/// Not nameable outside the crate, which seals the traits that build on it.
pub trait Scalar: Copy {
    /// Any node of this type.
    const STAND_IN: Node;
    fn from_term(term: Term) -> Self;
    fn term(self) -> Term;
}

pub trait Sealed {}

/// A scalar of a rule, or a plain number or boolean that can stand for one.
pub trait Operand: Sealed + Into<Self::Expr> {
    /// [`IntExpr`], [`FloatExpr`] or [`BoolExpr`].
    type Expr: Scalar;
}

pub(super) fn unary<T: Scalar, R: Scalar>(op: Unary, a: T) -> R {
    record(|recording| {
        let a = recording.id(a);
        recording.builder.add(Node::Unary(op, a))
    })
}

pub(super) fn binary<T: Scalar, R: Scalar>(op: Binary, a: T, b: T) -> R {
    record(|recording| {
        let (a, b) = (recording.id(a), recording.id(b));
        recording.builder.add(Node::Binary(op, a, b))
    })
}

/// Makes a number or boolean a run-time value of the kernel, so that changing it compiles nothing.
///
/// ```
/// # use burn_flash_attention::{Mask, param};
/// # let stride = 4;
/// let mask = Mask::keep(|at| (at.distance % param(stride)).eq(0));
/// ```
pub fn param<T: Operand>(value: T) -> T::Expr {
    let term = match value.into().term() {
        Term::Int { value, .. } => Term::Int { value, is_param: true },
        Term::Float { value, .. } => Term::Float { value, is_param: true },
        Term::Bool { value, .. } => Term::Bool { value, is_param: true },
        computed => computed,
    };
    // Inside a closure it takes its slot now, so that all its uses share one.
    let recorded: T::Expr = record(|recording| recording.resolve(term, T::Expr::STAND_IN));
    if matches!(recorded.term(), Term::Stray) { T::Expr::from_term(term) } else { recorded }
}

/// `then` where `condition` holds, and else `otherwise`. Both are computed; a NaN in the one not
/// taken reaches neither the result nor a gradient.
pub fn select<T: Operand>(condition: BoolExpr, then: T, otherwise: impl Into<T::Expr>) -> T::Expr {
    let (then, otherwise) = (then.into(), otherwise.into());
    record(|recording| {
        let node = Node::Select(recording.id(condition), recording.id(then), recording.id(otherwise));
        recording.builder.add(node)
    })
}

macro_rules! scalar {
    ($(#[$doc:meta])* $name:ident, $stand_in:expr, $term:ident, from $($plain:ty as $wide:ty),*) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        #[must_use]
        pub struct $name(Term);

        impl Scalar for $name {
            const STAND_IN: Node = $stand_in;
            fn from_term(term: Term) -> Self {
                Self(term)
            }
            fn term(self) -> Term {
                self.0
            }
        }

        impl Sealed for $name {}
        impl Operand for $name {
            type Expr = Self;
        }

        $(
            impl From<$plain> for $name {
                fn from(value: $plain) -> Self {
                    Self(Term::$term { value: value as $wide, is_param: false })
                }
            }
            impl Sealed for $plain {}
            impl Operand for $plain {
                type Expr = $name;
            }
        )*
    };
}

scalar! {
    /// An `i32` in a rule. Arithmetic wraps. `/` and `%` truncate, as in Rust, and give 0 for a zero
    /// divisor. A shift uses the low five bits of its count.
    IntExpr, Node::Int(0), Int, from i32 as i128, i64 as i128, u32 as i128, usize as i128
}
scalar! {
    /// A float in a rule: `f32`, or `f64` if q is.
    FloatExpr, Node::Float(0), Float, from f64 as f64, f32 as f64
}
scalar! {
    /// A boolean in a rule.
    BoolExpr, Node::Bool(false), Bool, from bool as bool
}

/// Only one plain type may stand on the left, or else Rust could not infer the type of `1.0 + x`.
macro_rules! operators {
    ($name:ident, left $plain:ty: $($trait:ident $method:ident $assign:ident $assign_method:ident $op:ident),*) => {$(
        impl<T: Into<$name>> ops::$trait<T> for $name {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                binary(Binary::$op, self, other.into())
            }
        }
        impl ops::$trait<$name> for $plain {
            type Output = $name;
            fn $method(self, other: $name) -> $name {
                binary(Binary::$op, self.into(), other)
            }
        }
        impl<T: Into<$name>> ops::$assign<T> for $name {
            fn $assign_method(&mut self, other: T) {
                *self = binary(Binary::$op, *self, other.into());
            }
        }
    )*};
}

macro_rules! logic {
    ($name:ident, left $plain:ty) => {
        operators!($name, left $plain: BitAnd bitand BitAndAssign bitand_assign And, BitOr bitor BitOrAssign bitor_assign Or,
            BitXor bitxor BitXorAssign bitxor_assign Xor);

        impl ops::Not for $name {
            type Output = Self;
            fn not(self) -> Self {
                unary(Unary::Not, self)
            }
        }
    };
}

macro_rules! arithmetic {
    ($name:ident, left $plain:ty, clamps with $at_least:ident and $at_most:ident) => {
        operators!($name, left $plain: Add add AddAssign add_assign Add, Sub sub SubAssign sub_assign Sub,
            Mul mul MulAssign mul_assign Mul, Div div DivAssign div_assign Div);

        impl ops::Neg for $name {
            type Output = Self;
            fn neg(self) -> Self {
                unary(Unary::Neg, self)
            }
        }

        impl $name {
            /// `self < other`.
            pub fn lt(self, other: impl Into<Self>) -> BoolExpr {
                binary(Binary::Lt, self, other.into())
            }
            /// `self <= other`.
            pub fn le(self, other: impl Into<Self>) -> BoolExpr {
                binary(Binary::Le, self, other.into())
            }
            /// `self > other`.
            pub fn gt(self, other: impl Into<Self>) -> BoolExpr {
                other.into().lt(self)
            }
            /// `self >= other`.
            pub fn ge(self, other: impl Into<Self>) -> BoolExpr {
                other.into().le(self)
            }
            /// `self == other`.
            pub fn eq(self, other: impl Into<Self>) -> BoolExpr {
                binary(Binary::Eq, self, other.into())
            }
            /// `self != other`.
            pub fn ne(self, other: impl Into<Self>) -> BoolExpr {
                !self.eq(other)
            }
            /// The smaller of the two. As in Rust, a NaN gives way to the other.
            pub fn min(self, other: impl Into<Self>) -> Self {
                binary(Binary::Min, self, other.into())
            }
            /// The larger of the two. As in Rust, a NaN gives way to the other.
            pub fn max(self, other: impl Into<Self>) -> Self {
                binary(Binary::Max, self, other.into())
            }
            /// At least `low`, and then at most `high`. As in Rust, a NaN stays one. A bound that is NaN does nothing.
            pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
                binary(Binary::$at_most, binary(Binary::$at_least, self, low.into()), high.into())
            }
            /// The absolute value.
            pub fn abs(self) -> Self {
                unary(Unary::Abs, self)
            }
        }
    };
}

arithmetic!(IntExpr, left i32, clamps with Max and Min);
arithmetic!(FloatExpr, left f64, clamps with ClampMin and ClampMax);
logic!(IntExpr, left i32);
logic!(BoolExpr, left bool);
operators!(IntExpr, left i32: Rem rem RemAssign rem_assign Rem, Shl shl ShlAssign shl_assign Shl, Shr shr ShrAssign shr_assign Shr);

impl IntExpr {
    /// The number of keys less the number of queries.
    pub(crate) fn offset() -> Self {
        leaf(Leaf::Offset)
    }

    /// The row of k at which the sequence starts.
    pub(crate) fn first_key() -> Self {
        leaf(Leaf::FirstKey)
    }

    /// Shifts zeros in.
    pub(crate) fn shift_right_unsigned(self, bits: i32) -> Self {
        binary(Binary::ShrUnsigned, self, bits.into())
    }

    /// As a float.
    pub fn float(self) -> FloatExpr {
        unary(Unary::ToFloat, self)
    }

    /// The remainder that is never negative, as Rust's; 0 for a zero divisor.
    pub fn rem_euclid(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let remainder = self % divisor;
        select(remainder.lt(0), remainder + divisor.abs(), remainder)
    }

    /// The quotient that goes with [`rem_euclid`](Self::rem_euclid); 0 for a zero divisor.
    pub fn div_euclid(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        self / divisor - select((self % divisor).lt(0), divisor.clamp(-1, 1), 0)
    }
}

impl BoolExpr {
    /// [`select`], as a method.
    pub fn select<T: Operand>(self, then: T, otherwise: impl Into<T::Expr>) -> T::Expr {
        select(self, then, otherwise)
    }

    /// Whether both hold or neither does.
    pub fn eq(self, other: impl Into<Self>) -> Self {
        !(self ^ other)
    }

    /// 1 or 0.
    pub fn int(self) -> IntExpr {
        unary(Unary::ToInt, self)
    }

    /// 1.0 or 0.0.
    pub fn float(self) -> FloatExpr {
        select(self, 1.0, 0.0)
    }
}

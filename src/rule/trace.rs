//! Recording a closure.
//!
//! Scalars must be `Copy`, so they cannot own their expressions. They name nodes of a graph that
//! belongs to the thread for as long as the closure runs.

use super::{Builder, IntExpr, Position, scalar::Scalar};
use crate::AttentionError;
use burn_flash_attention_kernels::rule::{Binary, Depends, Id, Leaf, Node};
use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// What a scalar stands for. Plain values belong to no recording until one uses them.
#[derive(Debug, Clone, Copy)]
pub enum Term {
    Node {
        recording: u64,
        id: Id,
    },
    Int {
        value: i128,
        is_param: bool,
    },
    Float {
        value: f64,
        is_param: bool,
    },
    Bool {
        value: bool,
        is_param: bool,
    },
    /// The result of an operation outside any closure.
    Stray,
}

pub(super) struct Recording {
    serial: u64,
    pub builder: Builder,
    /// The closure of a sum is running.
    pub is_in_sum: bool,
}

thread_local! {
    /// The innermost last: a closure may build another rule.
    static RECORDINGS: RefCell<Vec<Recording>> = const { RefCell::new(Vec::new()) };
}

impl Recording {
    /// The node for a term. `stand_in` has the term's type, and replaces one that cannot be used.
    pub fn resolve(&mut self, term: Term, stand_in: Node) -> Id {
        let builder = &mut self.builder;
        let fault = match term {
            Term::Node { recording, id } if recording == self.serial => return id,
            Term::Node { .. } | Term::Stray => AttentionError::ForeignScalar,
            Term::Int { value, is_param } => match i32::try_from(value) {
                Ok(value) if is_param => return builder.int_param(value),
                Ok(value) => return builder.add(Node::Int(value)),
                Err(_) => AttentionError::IntegerOutOfRange { value },
            },
            Term::Float { value, is_param: true } => return builder.float_param(value),
            Term::Float { value, .. } => return builder.add(Node::float(value)),
            Term::Bool { value, is_param: true } => {
                let (zero, flag) = (builder.add(Node::Int(0)), builder.int_param(value.into()));
                return builder.add(Node::Binary(Binary::Lt, zero, flag));
            }
            Term::Bool { value, .. } => return builder.add(Node::Bool(value)),
        };
        builder.report(fault);
        builder.add(stand_in)
    }

    pub fn id<T: Scalar>(&mut self, scalar: T) -> Id {
        self.resolve(scalar.term(), T::STAND_IN)
    }
}

/// Adds to the innermost recording.
pub(super) fn record<T: Scalar>(add: impl FnOnce(&mut Recording) -> Id) -> T {
    T::from_term(RECORDINGS.with_borrow_mut(|recordings| match recordings.last_mut() {
        Some(recording) => Term::Node { recording: recording.serial, id: add(recording) },
        None => Term::Stray,
    }))
}

pub(super) fn leaf<T: Scalar>(leaf: Leaf) -> T {
    record(|recording| recording.builder.add(Node::Leaf(leaf)))
}

/// Ends a recording even if its closure panics.
struct Open;

impl Open {
    fn new() -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let recording =
            Recording { serial: SERIAL.fetch_add(1, Ordering::Relaxed), builder: Builder::default(), is_in_sum: false };
        RECORDINGS.with_borrow_mut(|recordings| recordings.push(recording));
        Self
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        RECORDINGS.with_borrow_mut(Vec::pop);
    }
}

/// A finished recording.
#[derive(Debug, Clone)]
pub(crate) struct Expression {
    builder: Arc<Builder>,
    root: Id,
}

impl Expression {
    pub fn of<T: Scalar>(closure: impl FnOnce(Position) -> T) -> Self {
        let _open = Open::new();
        let [batch, head, q, kv, distance, first_query, first_key]: [IntExpr; 7] =
            [Leaf::Batch, Leaf::Head, Leaf::Query, Leaf::Key, Leaf::Distance, Leaf::FirstQuery, Leaf::FirstKey]
                .map(leaf);
        let (position, q_token, kv_token) = (q + IntExpr::offset(), q + first_query, kv + first_key);
        let result = closure(Position { batch, head, q, position, kv, distance, q_token, kv_token });
        RECORDINGS.with_borrow_mut(|recordings| {
            let recording = recordings.last_mut().expect("this recording is open");
            let root = recording.id(result);
            if recording.builder.graph().depends(root).on(Depends::INDEX) {
                recording.builder.report(AttentionError::ForeignScalar);
            }
            Self { builder: Arc::new(std::mem::take(&mut recording.builder)), root }
        })
    }

    /// This expression as a scalar of the innermost recording.
    pub fn inline<T: Scalar>(&self) -> T {
        record(|recording| recording.builder.import(self, None))
    }

    pub fn with_fault(mut self, fault: AttentionError) -> Self {
        Arc::make_mut(&mut self.builder).report(fault);
        self
    }

    pub(super) fn parts(&self) -> (&Builder, Id) {
        (&self.builder, self.root)
    }
}

//! `#[step]` and `#[tx_step]`.

mod expand;
mod function;
pub(crate) mod inline;
mod parameters;
mod policy;
mod supplies;

pub(crate) use function::attribute;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Tx,
}

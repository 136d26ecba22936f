//! The values that an engine supplies to `#[state]` parameters.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::sync::Arc;

/// The states by type, each with the name of its type. A state of type `S` is kept as an `Arc<S>`, which can be downcast to even if
/// `S` is a trait object.
#[derive(Default)]
pub struct States(HashMap<TypeId, (&'static str, Box<dyn Any + Send + Sync>)>);

impl States {
    pub(crate) fn insert<S: Send + Sync + 'static>(&mut self, state: S) {
        self.0.insert(TypeId::of::<S>(), (type_name::<S>(), Box::new(Arc::new(state))));
    }

    /// The state of type `S`, or else what a state of type `Arc<S>` or `Box<S>` points to.
    pub fn get<S: ?Sized + 'static>(&self) -> Option<&S> {
        let behind_pointer = || self.exactly::<Arc<S>>().map(Arc::as_ref).or(self.exactly::<Box<S>>().map(Box::as_ref));
        self.exactly().or_else(behind_pointer)
    }

    fn exactly<S: ?Sized + 'static>(&self) -> Option<&S> {
        self.0.get(&TypeId::of::<S>())?.1.downcast_ref::<Arc<S>>().map(Arc::as_ref)
    }

    pub(crate) fn type_names(&self) -> impl Iterator<Item = &'static str> {
        self.0.values().map(|(name, _)| *name)
    }

    /// The name of `S`, if there is no such state.
    pub fn lacks<S: ?Sized + 'static>(&self) -> Option<&'static str> {
        self.get::<S>().is_none().then(type_name::<S>)
    }
}

/// Says that a step lacks the state of this type, and what to do. It is fit to follow the step's name.
pub(crate) fn missing_state(ty: &str) -> String {
    let remedy = match ty.starts_with("dyn ") {
        true => format!("Call `state::<Arc<{ty}>>(..)` on the builder"),
        false => "Pass one to `state` on the builder".to_owned(),
    };
    format!("needs a `#[state]` of type `{ty}`, and the engine has none. {remedy}")
}

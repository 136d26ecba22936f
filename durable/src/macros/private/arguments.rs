//! Passing a step's arguments to its body, its fingerprint and its options.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::round_trip::private::Fingerprint;

#[diagnostic::on_unimplemented(
    message = "this step can run more than once, and its `{Self}` argument cannot be cloned",
    label = "each attempt needs one of its own",
    note = "take `&{Self}`, or derive `Clone`"
)]
pub trait Repeatable {
    fn again(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Repeatable for T {
    fn again(&self) -> Self {
        self.clone()
    }
}

pub fn for_each_attempt<T: Repeatable>(argument: &T) -> T {
    argument.again()
}

pub fn limit_key<K: std::fmt::Display + ?Sized>(key: &K) -> String {
    key.to_string()
}

/// The value of a computed `retries`, which may be of any integer type.
pub fn retries(count: impl TryInto<u32>) -> u32 {
    count.try_into().unwrap_or(0)
}

/// A step's argument. Method lookup prefers the inherent `add_to`, so an argument joins the fingerprint if
/// it can be serialised, and is left out if not.
pub struct Argument<'a, T: ?Sized>(pub &'a T);

impl<T: serde::Serialize + ?Sized> Argument<'_, T> {
    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        fingerprint.add(self.0);
    }
}

pub trait Unserialisable {
    fn add_to(&self, _: &mut Fingerprint) {}
}

impl<T: ?Sized> Unserialisable for Argument<'_, T> {}

/// An owned argument of a step whose annotation has no `retries`. A call may still give it some, if the argument is `Clone`. Method
/// lookup prefers this type's methods, which exist only then, and falls back on those of [`Once`].
pub struct Owned<T>(Once<T>);

/// See [`Owned`].
pub struct Once<T>(Option<T>);

pub fn owned<T>(argument: T) -> Owned<T> {
    Owned(Once(Some(argument)))
}

impl<T: Clone> Owned<T> {
    pub fn can_repeat(&self) -> bool {
        true
    }

    pub fn pass(&mut self, is_needed_again: bool) -> T {
        let argument = self.0.pass(false);
        self.0.0 = is_needed_again.then(|| argument.clone());
        argument
    }
}

impl<T> Once<T> {
    pub fn can_repeat(&self) -> bool {
        false
    }

    pub fn pass(&mut self, _: bool) -> T {
        self.0.take().expect("a step without retries is executed once")
    }
}

impl<T> Deref for Owned<T> {
    type Target = Once<T>;

    fn deref(&self) -> &Once<T> {
        &self.0
    }
}

impl<T> DerefMut for Owned<T> {
    fn deref_mut(&mut self) -> &mut Once<T> {
        &mut self.0
    }
}

/// Checks the type of a `#[state]` that is a trait object, as `if_shared(trait_object::<S>().verdict(), body)`. Method lookup prefers this
/// type's `verdict`, which exists only if `S` can be shared, to that of [`NotShared`].
pub struct TraitObject<S: ?Sized>(NotShared<S>);

pub struct NotShared<S: ?Sized>(PhantomData<S>);

pub struct IsShared;

pub fn trait_object<S: ?Sized>() -> TraitObject<S> {
    TraitObject(NotShared(PhantomData))
}

impl<S: ?Sized + Send + Sync> TraitObject<S> {
    pub fn verdict(&self) -> IsShared {
        IsShared
    }
}

impl<S: ?Sized> NotShared<S> {
    pub fn verdict(&self) -> Self {
        Self(PhantomData)
    }
}

impl<S: ?Sized> Deref for TraitObject<S> {
    type Target = NotShared<S>;

    fn deref(&self) -> &NotShared<S> {
        &self.0
    }
}

#[diagnostic::on_unimplemented(
    message = "a `#[state]` is shared between threads, and this trait object cannot be",
    label = "this must be `Send` and `Sync`",
    note = "give the trait these bounds where it is declared, as in `trait Gateway: Send + Sync`"
)]
pub trait Shared<F> {
    type Body;
    fn pass(body: F) -> Self::Body;
}

#[diagnostic::do_not_recommend]
impl<F> Shared<F> for IsShared {
    type Body = F;

    fn pass(body: F) -> F {
        body
    }
}

/// Gives the body back. After a bad verdict the compiler knows no type for it, and so does not also report it as not `Send`.
pub fn if_shared<V: Shared<F, Body = B>, F, B>(_: V, body: F) -> B {
    V::pass(body)
}

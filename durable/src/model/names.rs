//! The typed names of signals and requests, which go into a run, and of topics, on which a run publishes progress.

use std::fmt;

use super::REQUEST;
use crate::RoundTrip;
use crate::round_trip::Codec;

macro_rules! typed_name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<T> {
            pub(crate) name: &'static str,
            pub(crate) codec: Codec<T>,
        }

        impl<T> $name<T> {
            /// # Panics
            ///
            /// Unless the name has 1 to 128 bytes, has no NUL and does not begin with `@`. In a `const`, that
            /// is a compile error.
            pub const fn new(name: &'static str) -> Self
            where
                T: RoundTrip,
            {
                check(name.as_bytes());
                Self { name, codec: Codec::new() }
            }

            /// The name under which it is stored.
            pub const fn name(&self) -> &'static str {
                self.name
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name).finish()
            }
        }
    };
}

typed_name! {
    /// A kind of message that a run can [`receive`](crate::Ctx::receive), with a payload of type `T`.
    ///
    /// ```
    /// const APPROVAL: durable::Signal<bool> = durable::Signal::new("approval");
    /// ```
    ///
    /// Signals are kept until they are received, first in first out for each name, and each goes to one receiver.
    Signal
}

typed_name! {
    /// A kind of progress that a run publishes, with values of type `T`, for any process to
    /// [`follow`](crate::Handle::follow).
    ///
    /// ```
    /// const ROWS_DONE: durable::Topic<u64> = durable::Topic::new("rows_done");
    /// ```
    Topic
}

/// A kind of message that a run [`accept`](crate::Ctx::accept)s and answers, with a payload of type `In` and an answer of type `Out`.
///
/// ```
/// const ADD: durable::Request<String, u32> = durable::Request::new("add");
/// ```
///
/// Requests are kept like signals, first in first out for each name. A signal and a request may have the same name, and are then
/// still apart.
pub struct Request<In, Out> {
    pub(crate) name: &'static str,
    pub(crate) payload: Codec<In>,
    pub(crate) answer: Codec<Out>,
}

impl<In, Out> Request<In, Out> {
    /// # Panics
    ///
    /// As for [`Signal::new`].
    pub const fn new(name: &'static str) -> Self
    where
        In: RoundTrip,
        Out: RoundTrip,
    {
        check(name.as_bytes());
        Self { name, payload: Codec::new(), answer: Codec::new() }
    }

    /// The name under which it is stored.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn message_name(&self) -> String {
        format!("{}{REQUEST}", self.name)
    }
}

impl<In, Out> Clone for Request<In, Out> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<In, Out> Copy for Request<In, Out> {}

impl<In, Out> fmt::Debug for Request<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.name).finish()
    }
}

const fn check(mut name: &[u8]) {
    assert!(matches!(name.len(), 1..=128), "the name of a signal or a topic must have 1 to 128 bytes");
    assert!(name[0] != b'@', "the name of a signal or a topic must not begin with `@`");
    while let [first, rest @ ..] = name {
        assert!(*first != 0, "the name of a signal or a topic must not hold NUL");
        name = rest;
    }
}

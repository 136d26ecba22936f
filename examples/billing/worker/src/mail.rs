//! Mail to customers.

use std::io;
use std::sync::mpsc::Sender;

use durable::step;

/// A client of the mail service, for which a channel stands in.
pub struct Mailer(pub Sender<String>);

impl Mailer {
    /// The service takes no idempotency key, and a mail that is lost does less harm than one that comes twice.
    #[step(name = "mail", at_most_once, timeout = "30s")]
    pub(crate) async fn send(&self, to: &str, text: &str) -> io::Result<()> {
        self.0.send(format!("To {to}: {text}")).map_err(io::Error::other)
    }
}

//! Running Postgres on this machine: as whom, from which binaries, and how it is cleaned up.

mod account;
mod binaries;
mod cache;
mod download;
mod password;
mod watchdog;

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use uuid::Uuid;

use self::account::Account;
use self::watchdog::Watchdog;
use super::Error;

const PORT_ATTEMPTS: usize = 10;

/// A running server. Dropping it stops the server and removes its folder.
pub(super) struct Postgres {
    watchdog: Mutex<Watchdog>,
    port: u16,
}

impl Postgres {
    /// Starts a server, and returns it with its superuser's URL.
    pub(super) fn start() -> Result<(Self, String), Error> {
        let account = Account::choose()?;
        let binaries = binaries::find(&account)?;
        let folder = temp_folder(&account).join(format!("durable-pg-{}", Uuid::new_v4().simple()));
        let (password, verifier) = password::generate();

        let mut watchdog = Watchdog::spawn(&account, &binaries, &folder)?;
        watchdog.initialise(&verifier)?;
        let port = listen(&mut watchdog)?;

        // The parameters overrule PGSSLMODE and PGHOSTADDR in whichever process uses the URL.
        let url =
            format!("postgres://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=disable&hostaddr=127.0.0.1");
        Ok((Self { watchdog: Mutex::new(watchdog), port }, url))
    }

    pub(super) fn crash(&self, downtime: Duration) -> Result<(), Error> {
        let mut watchdog = self.watchdog.lock();
        watchdog.halt_server()?;
        std::thread::sleep(downtime);
        // While the server was down, the system may have given its port to an outgoing connection, so keep trying.
        for _ in 0..100 {
            if watchdog.start_server(self.port)? {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Err(Error::new(format_args!("port {} was taken while the cluster was down", self.port), "start a new cluster"))
    }
}

/// `TMPDIR`, unless it is root's own and closed to the account that runs the server.
fn temp_folder(account: &Account) -> PathBuf {
    match std::path::absolute(std::env::temp_dir()) {
        Ok(folder) if !account.is_borrowed() || account.can_write(&folder) => folder,
        _ => PathBuf::from("/tmp"),
    }
}

/// Starts the server on a free port, and returns the port. Postgres cannot pick one itself, and the one that we pick
/// may be taken before it binds, so this tries several.
fn listen(watchdog: &mut Watchdog) -> Result<u16, Error> {
    let no_port = |cause: &dyn std::fmt::Display| {
        Error::new(
            format_args!("cannot get a port on 127.0.0.1: {cause}"),
            "check that the loopback interface is up, or set DATABASE_URL",
        )
    };
    for _ in 0..PORT_ATTEMPTS {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
        let port = free.map_err(|cause| no_port(&cause))?.port();
        if watchdog.start_server(port)? {
            return Ok(port);
        }
    }
    Err(no_port(&format_args!("Postgres could bind none of {PORT_ATTEMPTS} free ones")))
}

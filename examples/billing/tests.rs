//! A year of billing, on the kit's clock.

use billing_api::{CHANGE_PLAN, Caller, Ending, Plan, subscription};
use billing_worker::gateway::GatewayError;
use billing_worker::statement::statement;
use billing_worker::{MONTH, books};
use durable::dev::Database;
use durable::testing::Kit;
use durable::{Error, Handle, Secret};
use sqlx::PgPool;

use crate::sandbox::{self, GOOD_CARD, Services};

struct Rig {
    kit: Kit,
    services: Services,
    pool: PgPool,
    _db: Database,
}

impl Rig {
    async fn new() -> Self {
        let _db = Database::new().await.unwrap();
        let pool = _db.pool().await.unwrap();
        let (worker, services) = sandbox::worker(pool.clone()).await.unwrap();
        Self { kit: Kit::launch(worker).await.unwrap(), services, pool, _db }
    }

    async fn subscribe(&self, tenant: &str, id: &str) -> Handle<subscription> {
        let (email, card) = ("customer@example.com".to_owned(), Secret::new(GOOD_CARD.to_owned()));
        let caller = Caller { tenant: tenant.to_owned(), user: "owner".to_owned() };
        subscription::start(self.kit.engine(), id, email, Plan::Basic, card).context(caller).await.unwrap()
    }

    /// The cents of the invoices that this tenant can see.
    async fn invoices(&self, tenant: &str) -> Vec<i64> {
        let mut tx = self.pool.begin().await.unwrap();
        books::enter_tenant(&mut tx, tenant).await.unwrap();
        sqlx::query_scalar("SELECT cents FROM invoices ORDER BY month").fetch_all(&mut *tx).await.unwrap()
    }

    fn fail_charges(&self, faults: impl IntoIterator<Item = GatewayError>) {
        self.services.gateway.faults.lock().unwrap().extend(faults);
    }
}

#[tokio::test]
async fn a_year_is_billed_month_by_month_and_each_tenant_sees_only_its_own() {
    let rig = Rig::new().await;
    let (changing, steady) = (rig.subscribe("acme", "a").await, rig.subscribe("globex", "g").await);
    rig.kit.advance(MONTH * 5 / 2).await.unwrap();
    assert_eq!(changing.request(CHANGE_PLAN, Plan::Pro).await.unwrap(), 4);
    rig.fail_charges([GatewayError::Unavailable, GatewayError::Unavailable, GatewayError::Unavailable]);
    rig.kit.advance(MONTH * 9).await.unwrap();
    assert!(matches!(steady.request(CHANGE_PLAN, Plan::Pro).await, Err(Error::Failed(_))));
    rig.kit.advance(MONTH).await.unwrap();

    assert_eq!(changing.result().await.unwrap(), Ending::Completed { statement: "a.csv".to_owned() });
    assert_eq!(rig.invoices("acme").await, [[900; 3].as_slice(), &[2_900; 9]].concat());
    assert_eq!(rig.invoices("globex").await, [900; 12]);
    let statement = String::from_utf8(rig.services.archive.download("a.csv")).unwrap();
    assert!(statement.starts_with("month,cents\n1,900\n") && statement.ends_with("11,2900\n12,2900\n"), "{statement}");
    let charges = rig.services.gateway.charges.lock().unwrap().clone();
    assert_eq!(
        charges.values().filter(|(merchant, _)| merchant == "acme").map(|(_, cents)| cents).sum::<i64>(),
        28_800
    );
    assert_eq!((charges.len(), rig.services.mails.try_iter().count()), (24, 24));
}

#[tokio::test]
async fn a_declined_card_is_not_tried_again_and_ends_the_subscription() {
    let rig = Rig::new().await;
    let run = rig.subscribe("acme", "a").await;
    rig.kit.advance(MONTH * 3 / 2).await.unwrap();
    rig.fail_charges([GatewayError::Unavailable, GatewayError::Declined { code: 54 }]);
    rig.kit.advance(MONTH).await.unwrap();
    assert_eq!(run.result().await.unwrap(), Ending::Lapsed { month: 3, code: 54 });
    assert_eq!((rig.kit.step("charge").executions(), rig.invoices("acme").await.len()), (4, 2));
    assert!(rig.services.mails.try_iter().last().unwrap().contains("declined"));
}

#[tokio::test]
async fn the_first_charge_gives_up_soon_and_its_failure_keeps_the_gateways_error() {
    let rig = Rig::new().await;
    rig.kit.step("charge").fails(GatewayError::Unavailable);
    let run = rig.subscribe("acme", "a").await;
    rig.kit.advance(MONTH).await.unwrap();
    let Err(Error::Failed(failure)) = run.result().await else { panic!("the run has not failed") };
    assert_eq!(format!("{failure:#}"), "could not charge for month 1: the gateway is unavailable");
    assert_eq!((failure.downcast(), rig.kit.step("charge").executions()), (Some(GatewayError::Unavailable), 2));
}

#[tokio::test]
async fn the_statement_is_asked_for_when_the_year_is_over() {
    let rig = Rig::new().await;
    rig.kit.child::<statement>().returns("stand-in.csv".to_owned());
    let run = rig.subscribe("acme", "a").await;
    rig.kit.advance(MONTH * 23 / 2).await.unwrap();
    assert!(rig.kit.child::<statement>().inputs().is_empty());
    rig.kit.advance(MONTH).await.unwrap();
    assert_eq!(run.result().await.unwrap(), Ending::Completed { statement: "stand-in.csv".to_owned() });
    assert_eq!(rig.kit.child::<statement>().inputs(), [serde_json::json!({"subscription": "a"})]);
}

#[tokio::test]
async fn whenever_the_worker_crashes_a_month_is_charged_once_and_no_mail_comes_twice() {
    let rig = Rig::new().await;
    let scenario = async |id: &str| {
        let run = rig.subscribe(id, id).await;
        run.request(CHANGE_PLAN, Plan::Pro).await?;
        let charges = std::mem::take(&mut *rig.services.gateway.charges.lock().unwrap());
        assert_eq!((charges.len(), rig.invoices(id).await), (1, vec![900]));
        assert!(rig.services.mails.try_iter().count() <= 1);
        Ok(())
    };
    assert_eq!(rig.kit.crash_everywhere(scenario).await.unwrap().len(), 9);
}

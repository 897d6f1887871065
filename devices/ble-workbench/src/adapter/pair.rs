//! The operations `pair` and `unpair`. The grant and the PIN are the operator's, and never arguments.

use std::time::Duration;

use bmahs_ble_decode::Address;
use bmahs_protocol::{Arg, Code, Failure};
use bmahs_source::Access;

use super::{
    Op, Reply, Request, Target,
    args::{expect_address_arg, on_peripheral},
};
use crate::{blea, problem::Problem, results::Pairing, selector::PeripheralSelector};

/// Someone may have to press a button on the peripheral.
const PAIRING_TIMEOUT: Duration = Duration::from_secs(60);

pub fn ops() -> Vec<Op> {
    let operation = |name, description| {
        let search = Arg::number("scan_timeout", "How long to listen for it.").unit("s").range(0.001..=600.0);
        on_peripheral(name, description)
            .arg(search.optional())
            .arg(expect_address_arg())
            .result("It is now so, and stays so for every program on this machine.")
            .returns(Arg::bool("changed", "False if it was so already."))
    };
    let pair =
        operation("pair", "Pairs with a peripheral. It needs the operator's grant, and the operator holds any PIN.");
    let unpair = operation("unpair", "Removes the pairing with a peripheral. It needs the operator's grant.");
    let ops = [Op::new(pair, |it| Box::pin(run_pair(it))), Op::new(unpair, |it| Box::pin(run_unpair(it)))];
    let extra_time = |it: &Request| it.seconds("scan_timeout").unwrap_or_default() + pairing_timeout(it) * 2;
    ops.map(|op| op.access(Access::None).with_extra_time(extra_time).with_timeout_arg().with_full_arg()).into()
}

async fn run_pair(request: &Request) -> Reply {
    permitted_address(request).await?;
    let mut target = request.target().await?;
    target.timeout = Some(pairing_timeout(request));
    let mut connection = target.open().await?;
    request.context.progress.report("Pairing");
    let changed = connection.pair().await?;
    let pairing = Pairing { is_pair: true, changed, search_timeout: request.search_timeout() };
    Ok(blea::result(&target.finished(pairing)))
}

/// The peripheral need not be in range, since it is this machine that forgets.
async fn run_unpair(request: &Request) -> Reply {
    let address = permitted_address(request).await?;
    let central = &request.fleet.central;
    central.ready().await?;
    let target = Target::new(request, request.sighting(address));
    target.disconnect().await;
    let changed = central.unpair(address, request.timeout(), &request.sent).await?;
    let pairing = Pairing { is_pair: false, changed, search_timeout: request.search_timeout() };
    Ok(blea::result(&target.finished(pairing)))
}

/// Returns the peripheral's address, if its pairing may be changed now.
async fn permitted_address(request: &Request) -> Result<Address, Problem> {
    let selector = request.resolve_alias(request.call.get::<String>("peripheral")?.parse()?);
    if !matches!(selector, PeripheralSelector::Address(_)) {
        return Err(Problem::config("Anyone can advertise a name, so give the peripheral's address."));
    }
    let address = request.address().await?;
    request.fleet.central.may_pair(address)?;
    if request.owners.is_shared(&request.context.owner, address) {
        let message = "Another caller has a link to this peripheral, which a change of pairing could cut.";
        return Err(Failure::new(Code::Busy, message).into());
    }
    Ok(address)
}

fn pairing_timeout(request: &Request) -> Duration {
    request.seconds("timeout").unwrap_or(PAIRING_TIMEOUT)
}

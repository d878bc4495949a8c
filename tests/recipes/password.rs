use k8s_openapi::api::core::v1::Secret;
use operator_runtime::prelude::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Account", namespaced)]
struct AccountSpec {
    user: String,
}

#[on::reconcile(plannable)]
async fn keep_password(account: &Account, secrets: Children<Secret>) -> Result<()> {
    secrets.ensure(account.name_any(), new_password).await?;
    Ok(())
}

fn new_password() -> Result<Secret> {
    let password = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    Ok(Secret { string_data: Some([("password".into(), password)].into()), ..Default::default() })
}

fn operator() -> Operator {
    Operator::new("accounts.example.com").crd::<Account>()
}

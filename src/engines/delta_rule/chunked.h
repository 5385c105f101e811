#pragma once

#include "engines/delta_rule/engines.h"

namespace treadle::engines {

extern const DeltaRuleEngine kSm90DeltaRule, kSm80DeltaRule;
extern const DeltaRuleBackwardEngine kSm90DeltaRuleBackward, kSm80DeltaRuleBackward;

}  // namespace treadle::engines

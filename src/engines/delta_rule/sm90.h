#pragma once

#include "engines/delta_rule/engines.h"

namespace treadle::engines {

extern const DeltaRuleEngine kSm90DeltaRule;
extern const DeltaRuleBackwardEngine kSm90DeltaRuleBackward;

}  // namespace treadle::engines
